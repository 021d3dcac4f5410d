"""`kubectl upswell explain`, through the real kubectl, on what the real operator wrote."""

import asyncio
import json
import os
import subprocess
import sys
import sysconfig

import pytest
import yaml

from support.cluster import CRDS, api_server_alone, deployment, eventually, kubectl, operator_process
from support.helm import ROOT
from support.scaling import Tenant, conditions
from support.specs import autoscaler
from upswell.kube.client import KubeClient
from upswell.kube.resources import AIBRIX_AUTOSCALERS, DEPLOYMENTS, NAMESPACES


@pytest.fixture
async def bare():
    async with (
        api_server_alone() as cluster,
        await KubeClient.connect(cluster.kubeconfig) as kube,
    ):
        yield cluster, kube


def aibrix_crd():
    """With only those status fields that AIBrix's own has."""
    crd = yaml.safe_load((ROOT / "crds/aibrix/podautoscalers.yaml").read_text())
    names = "desiredScale", "actualScale", "lastScaleTime", "scalingHistory", "scheduledBounds", "conditions"
    kept = {name: {"x-kubernetes-preserve-unknown-fields": True} for name in names}
    (version,) = crd["spec"]["versions"]
    version["schema"]["openAPIV3Schema"]["properties"]["status"] = {"type": "object", "properties": kept}
    return crd


def with_a_second_context(kubeconfig, path):
    config = yaml.safe_load(kubeconfig.read_text())
    config["contexts"].append({"name": "mine", "context": config["contexts"][0]["context"] | {"namespace": "models"}})
    path.write_text(yaml.safe_dump(config))
    return path


async def test_kubectl_explains_both_kinds_before_and_after_an_operator(bare, endpoint, monkeypatch, tmp_path):
    cluster, kube = bare
    tenant = Tenant(kube, "models")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)

    def explain(*arguments, check=True):
        return kubectl(cluster, "upswell", "explain", *arguments, check=check)

    async def account(name="upa/chat"):
        return json.loads((await explain(name, "-n", "models", "-o", "json")).stdout)

    def doubts(account):
        return [doubt["reason"] for doubt in account["doubts"]]

    await kube.create(CRDS.path(), aibrix_crd())
    await kube.create(NAMESPACES.path(), {"metadata": {"name": "models"}})
    endpoint.set(25)
    for name in "chat", "theirs":
        await kube.create(DEPLOYMENTS.path("models"), deployment(name, 5))
    await tenant.autoscale(endpoint.source(), observeWindowSeconds=600)
    assert doubts(await account()) == ["NoStatus"]
    source = endpoint.source(target="10", protocolType="http")
    theirs = autoscaler(source, name="theirs", scalingStrategy="KPA", minReplicas=6)
    theirs["apiVersion"] = AIBRIX_AUTOSCALERS.api_version
    await eventually(lambda: kube.create(AIBRIX_AUTOSCALERS.path("models"), theirs))

    async def theirs_is_ready():
        status = (await kube.get(AIBRIX_AUTOSCALERS.path("models", "theirs")))["status"]
        return conditions(status)["Ready"]["status"] == "True"

    flags = "--allow-local-endpoints", "--no-leader-election", "--no-placement", "--aibrix"
    async with operator_process(cluster.kubeconfig, *flags):
        await tenant.holds("WarmUp")
        await tenant.condition("Ready", "Scaling")
        await eventually(theirs_is_ready)
    told, short, mistyped = await asyncio.gather(
        explain("chat", "--kubeconfig", with_a_second_context(cluster.kubeconfig, tmp_path / "a"), "--context", "mine"),
        account("theirs"),
        explain("chta", "-n", "models", check=False),
    )
    print(told.stdout)
    assert told.stdout.startswith("models/chat, for Deployment/chat (KPA)\nCount:    5 wanted, ")
    assert "Held by:  WarmUp, for another " in told.stdout
    assert f"(until {(await tenant.status())['hold']['until']})" in told.stdout
    assert "10m stable window: 25 in all / 10 per pod = 2.5, so 3 pods" in told.stdout
    assert (doubts(short), short["desired"], short["hold"]["rule"]) == (["ShortStatus"], 6, "MinReplicas")
    assert short["why"].endswith("needs 3 pods; minReplicas is 6")
    assert (mistyped.returncode, mistyped.stdout) == (1, "")
    assert "no PodAutoscaler or RevisionSet chta in the namespace models" in mistyped.stderr
    assert "did you mean chat?" in mistyped.stderr

    await tenant.edit(maxReplicas=2)
    stale = await account()
    assert (doubts(stale), stale["bounds"]["max"]) == (["SpecChanged"], 100)


@pytest.mark.usefixtures("operator")
async def test_pods_that_find_no_node_make_it_unready_and_explain_does_not_blame_the_bound(cluster, tenant, endpoint):
    body = deployment("chat", 1, nodeSelector={"gpu": "absent"})
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
    endpoint.set(100)
    await tenant.autoscale(endpoint.source(), maxReplicas=3)
    await tenant.until(lambda status: "3 pods cannot be scheduled" in conditions(status)["Ready"]["message"])
    assert conditions(await tenant.status())["Ready"]["reason"] == "PodsUnschedulable"

    command = "-m", "upswell", "explain", "chat", "-n", tenant.namespace, "--kubeconfig", str(cluster.kubeconfig)
    text = await asyncio.to_thread(subprocess.run, [sys.executable, *command], capture_output=True, text=True)
    lines = text.stdout.splitlines()
    assert next(line for line in lines if line.startswith("Why:")).split(None, 1)[1].startswith("3 pods cannot be")
    assert "Held by:  PodsUnschedulable" in text.stdout
    assert "MaxReplicas" not in text.stdout

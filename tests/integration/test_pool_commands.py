"""The CapacityPool's CRD, `explain`, and the policy on claims. The last test removes the CRD."""

import asyncio
import json
import subprocess
import sys

import pytest

from support.cluster import CRDS, api_server_alone, create_namespace, deployment, eventually, kubectl, operator_process
from support.helm import ROOT
from support.specs import autoscaler
from support.stored_pools import ACCEPTED_POOLS, GPU, REFUSED_POOLS, capacity_pool, create_member
from upswell.api.capacity_pool import parse_pool
from upswell.kube.client import ApiError, KubeClient
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, EVENTS, NODES

STRICT_DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}


@pytest.fixture(scope="module")
async def cluster():
    async with api_server_alone() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
async def kube(cluster):
    async with await KubeClient.connect(cluster.kubeconfig) as client:
        yield client


async def explain(kubeconfig, *arguments):
    command = [sys.executable, "-m", "upswell", "explain", *arguments, "--kubeconfig", str(kubeconfig)]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("field", "body"), REFUSED_POOLS)
async def test_the_api_server_refuses_and_names_the_field(kube, field, body):
    with pytest.raises(ApiError, match=field):
        await kube.create(CAPACITY_POOLS.path(), body, STRICT_DRY_RUN)


@pytest.mark.parametrize("body", ACCEPTED_POOLS)
async def test_what_is_stored_means_what_was_written_and_so_does_what_validate_prints(kube, body):
    spec = parse_pool(body).spec
    for written in body, body | {"spec": spec.to_json()}:
        assert parse_pool(await kube.create(CAPACITY_POOLS.path(), written, STRICT_DRY_RUN)).spec == spec is not None


async def test_the_example_policy_limits_floors_and_priorities_in_its_namespaces(cluster, kube):
    await kubectl(cluster, "create", "namespace", "team-a", check=True)
    await kubectl(cluster, "apply", "-f", ROOT / "docs/examples/policies/pool-claims.yaml", check=True)
    schedule = {"name": "day", "startTime": "08:00", "endTime": "18:00"}

    async def is_refused(resource, body, namespace="team-a"):
        try:
            await kube.create(resource.path(namespace), body, STRICT_DRY_RUN)
        except ApiError as error:
            if "shares its GPUs" not in str(error):
                raise
            return True
        return False

    for claim in (
        (AUTOSCALERS, autoscaler(minReplicas=2)),
        (AUTOSCALERS, autoscaler(schedules=[schedule | {"minReplicas": 2}])),
        (DEPLOYMENTS, deployment("chat", 1, priorityClassName="system-cluster-critical")),
    ):
        await eventually(lambda claim=claim: is_refused(*claim))
        assert not await is_refused(*claim, "default")
    assert not await is_refused(AUTOSCALERS, autoscaler(schedules=[schedule | {"maxReplicas": 2}]))
    for fields in {}, {"priorityClassName": "batch"}:
        assert not await is_refused(DEPLOYMENTS, deployment("chat", 1, **fields))


async def test_an_administrator_sees_the_pool_and_a_tenant_only_its_own_part(cluster, kube, tmp_path):
    ours, theirs = await create_namespace(kube), await create_namespace(kube)
    status = {"allocatable": {GPU: "2", "pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]}
    await kube.create(NODES.path(), {"metadata": {"name": "gpu-1"}, "status": status})
    await kube.create(CAPACITY_POOLS.path(), capacity_pool(namespaces=[ours, theirs], limit=2))
    for namespace in ours, theirs:
        await create_member(kube, namespace)
    for command in (
        ("serviceaccount", "tenant"),
        ("role", "reader", "--verb=get,list", "--resource=podautoscalers,events"),
        ("rolebinding", "reader", "--role=reader", f"--serviceaccount={ours}:tenant"),
        ("token", "tenant"),
    ):
        made = await kubectl(cluster, "create", "-n", ours, *command, check=True)
    cluster.control_plane.credentials.write_kubeconfig(tenant := tmp_path / "config", kube.server, made.stdout.strip())

    async def is_reported():
        assert len((await kube.get(CAPACITY_POOLS.path(name="gpus")))["status"]["members"]) == 2
        body = await kube.get(AUTOSCALERS.path(ours, "member"))
        return body["status"]["capacityPool"] and body["metadata"]

    async with operator_process(cluster.kubeconfig, "--no-leader-election"):
        metadata = await eventually(is_reported, 60)
    about = {"kind": "PodAutoscaler", **{field: metadata[field] for field in ("namespace", "name", "uid")}}
    event = {"metadata": {"name": "yield"}, "involvedObject": about, "reason": "Yielded", "message": "gave up a pod"}
    await kube.create(EVENTS.path(ours), event)

    whole, misspelt, own, forbidden = await asyncio.gather(
        explain(cluster.kubeconfig, "ucp/gpus", "-o", "json"),
        explain(cluster.kubeconfig, "capacitypool/gpu"),
        explain(tenant, "member", "-n", ours),
        explain(tenant, "ucp/gpus"),
    )
    account = json.loads(whole.stdout)
    assert (account["reason"], account["capacity"], account["doubts"]) == ("Sharing", 2, [])
    assert {(it["namespace"], it["wanted"], it["granted"]) for it in account["members"]} == {
        (ours, 1, 1),
        (theirs, 1, 1),
    }
    assert (misspelt.returncode, "did you mean gpus?" in misspelt.stderr) == (1, True)
    assert "it wants 1 pod, and the CapacityPool gpus grants that" in own.stdout
    assert "Yielded: gave up a pod" in own.stdout
    assert (forbidden.returncode, "pools are for administrators" in forbidden.stderr) == (1, True)
    assert theirs not in own.stdout + forbidden.stderr


async def test_without_the_crd_the_operator_scales_and_explain_says_so(cluster, kube):
    await kube.delete(CRDS.path(name=str(CAPACITY_POOLS)))
    await kubectl(cluster, "wait", "--for=delete", f"crd/{CAPACITY_POOLS}", check=True)
    namespace = await create_namespace(kube)
    await kube.create(DEPLOYMENTS.path(namespace), deployment("chat", 1))
    await kube.create(AUTOSCALERS.path(namespace), autoscaler(name="chat", minReplicas=2))

    async def has_scaled():
        return (await kube.get(DEPLOYMENTS.path(namespace, "chat")))["spec"]["replicas"] == 2

    async with operator_process(cluster.kubeconfig, "--no-leader-election") as operator:
        await eventually(has_scaled, 60)
        assert await operator.ready()
        assert "capacitypools" not in operator.log
    assert "has no CapacityPool CRD" in (await explain(cluster.kubeconfig, "ucp/gpus")).stderr

"""What `upswell sweep` leaves alone, and what it warns of. The usual path is tested with Helm, in e2e/."""

import asyncio
import json
import subprocess

import pytest

from support.cluster import deployment, until_observed
from support.scaling import Tenant
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND, SET_LABEL
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US, slice_name
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, ENDPOINT_SLICES, REVISION_SETS, SERVICES
from upswell.sandbox.processes import python_module


@pytest.fixture
def tenant(kube, namespace):
    return Tenant(kube, namespace)


async def sweep(cluster, *flags):
    command = python_module("upswell", "sweep", f"--kubeconfig={cluster.kubeconfig}", "--output=json", *flags)
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)


async def at_zero(tenant, body, **spec):
    name = body["metadata"]["name"]
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
    await until_observed(tenant.kube, DEPLOYMENTS.path(tenant.namespace, name))
    await tenant.autoscale(name=name, **spec)


async def route(tenant, name, target):
    """A Service with no selector, and the slice that the operator would have left for it."""
    service = {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}
    uid = (await tenant.kube.create(SERVICES.path(tenant.namespace), service))["metadata"]["uid"]
    metadata = {
        "name": slice_name(name, uid),
        "labels": {SERVICE_NAME: name, MANAGED_BY: US, "autoscaling.upswell.dev/autoscaler-uid": "gone"},
        "annotations": {"autoscaling.upswell.dev/target": f"apps/v1/Deployment/{target}"},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid}],
    }
    await tenant.kube.create(ENDPOINT_SLICES.path(tenant.namespace), {"metadata": metadata, "addressType": "IPv4"})


async def test_it_names_a_target_that_does_not_start_and_a_service_that_can_get_no_selector(cluster, tenant):
    body, namespace = deployment("chat", 0, nodeSelector={"nowhere": "true"}), tenant.namespace
    body["spec"]["selector"]["matchExpressions"] = [{"key": "canary", "operator": "DoesNotExist"}]
    await at_zero(tenant, body)
    await at_zero(tenant, deployment("workers", 0))
    await at_zero(tenant, deployment("paused", 0), paused=True)
    await route(tenant, "chat", "chat")

    done = await sweep(cluster, "-n", namespace, "--timeout=1s", "--propagation-delay=0")

    chat = [f"{namespace}/chat"]
    assert json.loads(done.stdout) == {
        "woken": [*chat, f"{namespace}/workers"],
        "restored": [],
        "stillOnStandby": [],
        "notReady": chat,
        "removed": chat,
        "withoutRoute": chat,
    }
    assert [await tenant.replicas(name) for name in ("chat", "workers", "paused")] == [1, 1, 0]


async def test_of_a_revision_set_only_the_revisions_that_its_services_lead_to_are_woken(cluster, kube, tenant):
    namespace, revisions = tenant.namespace, ("old", "minor", "busiest", "tagged")
    traffic = [
        {"revision": "minor", "percent": 40},
        {"revision": "busiest", "percent": 30},
        {"revision": "busiest", "percent": 30},
        {"revision": "tagged", "percent": 0, "tag": "next"},
    ]
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "shop"}, "spec": {"traffic": traffic}}
    await kube.create(REVISION_SETS.path(namespace), body)
    await kube.patch(REVISION_SETS.path(namespace, "shop", "status"), {"status": {"traffic": traffic}})
    for name in revisions:
        await at_zero(tenant, deployment(name, 0), activation={"service": "shop"})
    await at_zero(tenant, deployment("orphan-1", 0), activation={"service": "orphan"})
    await kube.patch(AUTOSCALERS.path(namespace, "orphan-1"), {"metadata": {"labels": {SET_LABEL: "orphan"}}})
    await at_zero(tenant, deployment("plain", 0), activation={"service": "plain"})
    await route(tenant, "shop", "busiest")
    await route(tenant, "shop-next", "tagged")

    async def woken():
        done = await sweep(cluster, "-n", namespace, "--timeout=1s", "--propagation-delay=0")
        return [entry.removeprefix(f"{namespace}/") for entry in json.loads(done.stdout)["woken"]]

    assert await woken() == ["busiest", "plain", "tagged"]
    services = (await kube.get(SERVICES.path(namespace)))["items"]
    assert {it["metadata"]["name"]: it["spec"]["selector"] for it in services} == {
        "shop": {"app": "busiest"},
        "shop-next": {"app": "tagged"},
    }

    # The slices are gone now, and only the status tells which revisions are in use.
    for name in "busiest", "tagged":
        await tenant.resize(0, name)
    assert await woken() == ["busiest", "tagged"]


async def test_an_installation_sweeps_no_namespace_in_which_another_acts(cluster, kube, tenant):
    namespace = tenant.namespace
    await at_zero(tenant, deployment("chat", 0))
    signature = {"type": "Managed", "status": "True", "message": f"managed by the installation {namespace}/red"}
    await kube.patch(AUTOSCALERS.path(namespace, "chat", "status"), {"status": {"conditions": [signature]}})

    for name, replicas in ("blue", 0), ("red", 1):
        operator = deployment(name, 0)
        operator["spec"]["template"]["spec"]["containers"][0]["args"] = [
            "operator",
            "-n",
            namespace,
            "--lease-name",
            name,
        ]
        await kube.create(DEPLOYMENTS.path(namespace), operator)

        done = await sweep(cluster, f"--operator={namespace}/{name}")

        assert done.returncode == 0, done.stderr
        assert await tenant.replicas() == replicas


async def test_nothing_can_be_kept_without_naming_the_operator_that_keeps_it(cluster):
    done = await sweep(cluster, "--keep-namespace=chat")

    assert done.returncode == 2
    assert "--operator" in done.stderr

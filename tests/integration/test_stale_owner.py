"""A replica that takes over a RevisionSet or a Service while its watches are behind."""

import asyncio
import contextlib

import pytest

from support.cluster import api_server_alone, deployment, eventually, operator_process
from support.ports import unused_port
from support.relay import Relay, failure
from support.specs import autoscaler, pod_source
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND
from upswell.api.target import TargetRef
from upswell.cache.caches import Caches
from upswell.cache.network import NetworkCache
from upswell.cache.slices import Slice, slice_name
from upswell.control.interfaces import SplitView
from upswell.control.revisions.reconciler import RevisionSetReconciler
from upswell.control.scalers import MultiScaler
from upswell.kube.client import KubeClient
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, ENDPOINT_SLICES, REVISION_SETS, SERVICES
from upswell.kube.watches import Watches
from upswell.link.messages import SERVER_NAME
from upswell.runtime.events import EventRecorder
from upswell.sandbox.credentials import self_signed

PATH = REVISION_SETS.path("default", "web")


@pytest.fixture
async def sandbox():
    async with api_server_alone() as started:
        yield started


@pytest.fixture
async def kube(sandbox):
    async with await KubeClient.connect(sandbox.kubeconfig) as client:
        yield client


async def stalled_caches(kube):
    """They have the cluster as it is now, and hear of nothing later."""
    watches, namespaces = Watches(kube), ("default",)
    network = NetworkCache(watches, namespaces, every_pod=False, every_namespace=False, policies_in=None)
    caches = Caches(kube, watches, namespaces, network, aibrix=False, pools=False)
    watching = asyncio.create_task(watches.run())
    await eventually(lambda: all(watch.complete.is_set() for watch in watches))
    watching.cancel()
    await asyncio.wait([watching])
    return caches


@contextlib.contextmanager
def owner(kube, caches):
    reconciler = RevisionSetReconciler(
        caches.revision_sets.get("default", "web"),
        client=kube,
        caches=caches,
        scalers=MultiScaler(),
        events=EventRecorder(kube),
        view_split=lambda _: SplitView(),
    )
    try:
        yield
    finally:
        reconciler.stop()


async def create_set(kube, **spec):
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "web"}, "spec": spec}
    await kube.create(REVISION_SETS.path("default"), body)


async def store_split(kube, revision):
    """It leaves out the generation, which shows when the next owner has written."""
    traffic, records = [{"revision": revision, "percent": 100}], [{"name": revision, "wanted": 100, "started": True}]
    await kube.patch(f"{PATH}/status", {"status": {"traffic": traffic, "revisions": records, "observedGeneration": 0}})


async def next_status(kube):
    async def written():
        status = (await kube.get(PATH)).get("status", {})
        return status.get("observedGeneration") and status

    return await eventually(written)


async def objects(kube, resource):
    return (await kube.get(resource.path("default")))["items"]


async def test_it_keeps_the_revision_and_the_edit_that_it_has_not_heard_of(kube):
    await create_set(kube, template=deployment("old")["spec"]["template"])
    behind = await stalled_caches(kube)
    await kube.patch(PATH, {"spec": {"template": deployment("new")["spec"]["template"]}})
    with owner(kube, await stalled_caches(kube)):
        await next_status(kube)
    await store_split(kube, "web-1")
    [made] = await objects(kube, AUTOSCALERS)
    behind.revision_sets.note_child(AUTOSCALERS, made)

    with owner(kube, behind):
        status = await next_status(kube)
    assert (status["split"], status["latestRevision"], status["observedGeneration"]) == ("web-1 100%", "web-1", 2)
    assert [it["metadata"]["name"] for it in await objects(kube, DEPLOYMENTS)] == ["web-1"]
    assert [it["metadata"]["uid"] for it in await objects(kube, AUTOSCALERS)] == [made["metadata"]["uid"]]


async def test_a_users_own_autoscaler_loses_its_traffic_only_once_it_is_really_gone(kube, caplog):
    await create_set(kube, traffic=[{"revision": "blue", "percent": 100}])
    behind = await stalled_caches(kube)
    await kube.create(AUTOSCALERS.path("default"), autoscaler(pod_source("requests", 5), name="blue"))
    await store_split(kube, "blue")

    with owner(kube, behind):
        await eventually(lambda: "the watch has yet to show the PodAutoscaler blue" in caplog.text)
        assert (await kube.get(PATH))["status"]["traffic"] == [{"revision": "blue", "percent": 100}]
        await kube.delete(AUTOSCALERS.path("default", "blue"))
        assert (await next_status(kube))["traffic"] == []


async def test_a_sleeping_service_is_released_only_once_its_autoscaler_is_really_gone(sandbox, kube, tmp_path):
    async def hide_autoscalers(request, _):
        return failure(500) if AUTOSCALERS.plural in request.path and "watch" in request.query else None

    async def selector():
        return (await kube.get(SERVICES.path("default", "web")))["spec"].get("selector")

    self_signed(tmp_path, SERVER_NAME)
    link = f"--link-listen=127.0.0.1:{unused_port()}", f"--link-certificates={tmp_path}"
    flags = "--no-placement", "--activation-namespace=default", "--activator-account=kube-system/upswell-activator"
    await kube.create(DEPLOYMENTS.path("default"), deployment("web"))
    async with Relay(sandbox).running() as relay, operator_process(relay.kubeconfig, *link, *flags) as operator:
        await eventually(lambda: "holds 64" in operator.log)
        relay.intercept = hide_autoscalers
        relay.cut_watches()
        body = autoscaler(pod_source("requests", 5), name="web", minReplicas=0, activation={"service": "web"})
        owner_uid = (await kube.create(AUTOSCALERS.path("default"), body))["metadata"]["uid"]
        body = {"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}}
        uid = (await kube.create(SERVICES.path("default"), body))["metadata"]["uid"]
        stored = Slice(slice_name("web", uid), uid, owner_uid, TargetRef(kind="Deployment", name="web"), {}, ())
        await kube.create(ENDPOINT_SLICES.path("default"), stored.to_json("web", "IPv4", {}, "kube-system"))

        await eventually(lambda: "has yet to show the latest of web" in operator.log)
        assert await selector() is None
        await kube.delete(AUTOSCALERS.path("default", "web"))
        await eventually(selector)

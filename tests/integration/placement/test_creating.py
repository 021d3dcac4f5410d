"""Creating a pod with its node already set."""

import asyncio

import pytest

from support.cluster import eventually
from support.placement import api
from support.placement import objects as o
from support.relay import failure
from upswell.kube.client import ApiError
from upswell.kube.fence import Fence
from upswell.kube.resources import PODS, VOLUME_CLAIMS, Resource
from upswell.placement.verdicts import Fit

RUNTIME_CLASSES = Resource("node.k8s.io/v1", "runtimeclasses")
LIMIT_RANGES = Resource("v1", "limitranges")
QUOTAS = Resource("v1", "resourcequotas")


def template(requests=None, **spec):
    return {"metadata": {"generateName": "chat-"}, "spec": {"containers": [o.container(requests)], **spec}}


def is_real_creation(request):
    return request.method == "POST" and request.path.endswith("/pods") and "dryRun" not in request.query


async def admitted(rig, manifest, check):
    """Admission plugins read from caches of their own."""

    async def dry_run_shows_it():
        return check((await rig.kube.create(PODS.path(rig.namespace), manifest, {"dryRun": "All"}))["spec"])

    await eventually(dry_run_shows_it)


async def uids(rig):
    return [pod["metadata"]["uid"] for pod in await api.listed(rig.kube, PODS, rig.namespace)]


@pytest.mark.parametrize(
    ("asking_node", "expected"),
    [
        ({}, "asking"),
        ({"allocatable": {"cpu": "1"}}, "warm"),
        ({"taints": [{"key": "k", "effect": "NoSchedule"}]}, "warm"),
        ({"unschedulable": True}, "warm"),
        ({"ready": "Unknown"}, "warm"),
    ],
)
async def test_the_pod_goes_to_the_asking_node_else_to_one_with_its_image(rig, asking_node, expected):
    await asyncio.gather(rig.node("asking", **asking_node), rig.node("cold"), rig.node("warm", images=["server"]))
    scheduler, manifest = await rig.start(), template({"cpu": "2"})
    creation = await scheduler.create_pod(rig.namespace, manifest, preferred_node="asking")
    assert creation.verdict.fits
    assert await uids(rig) == [creation.pod["metadata"]["uid"]]
    assert creation.pod["spec"]["nodeName"] == expected
    assert manifest == template({"cpu": "2"})


async def test_racing_creations_fill_a_node_exactly_though_the_watch_is_stalled(rig):
    await rig.node("n1", allocatable={o.GPU: "8"})
    scheduler = await rig.start()
    rig.relay.flowing.clear()
    for _ in range(2):
        await asyncio.gather(*(scheduler.create_pod(rig.namespace, template({o.GPU: "1"})) for _ in range(20)))
    assert len(await uids(rig)) == 8
    rig.relay.flowing.set()
    await eventually(lambda: len(rig.cluster.pods) == 8)
    assert rig.cluster.node_info("n1").free(o.GPU) == 0


async def test_requests_and_selectors_that_admission_adds_are_judged(rig):
    await rig.node("small", allocatable={"cpu": "1"}, labels={"runtime": "safe"})
    await rig.node("plain")
    await rig.node("right", labels={"runtime": "safe"})
    limits = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "1"}}]}
    await rig.kube.create(LIMIT_RANGES.path(rig.namespace), {"metadata": {"name": "defaults"}, "spec": limits})
    scheduling = {"scheduling": {"nodeSelector": {"runtime": "safe"}}, "overhead": {"podFixed": {"cpu": "500m"}}}
    await rig.kube.create(RUNTIME_CLASSES.path(), {"metadata": {"name": "safe"}, "handler": "safe", **scheduling})
    manifest = template(runtimeClassName="safe")
    await admitted(rig, manifest, lambda spec: spec["containers"][0]["resources"]["requests"])

    scheduler = await rig.start()
    for preferred in "small", "plain":
        creation = await scheduler.create_pod(rig.namespace, manifest, preferred_node=preferred)
        assert creation.pod["spec"]["nodeName"] == "right"


async def test_a_pod_that_admission_enlarges_after_its_dry_run_is_taken_back(rig):
    await rig.node("n1")
    await rig.kube.create(RUNTIME_CLASSES.path(), {"metadata": {"name": "growing"}, "handler": "growing"})
    manifest = template(runtimeClassName="growing")

    async def grow_first(request, _):
        if is_real_creation(request):
            await rig.kube.patch(RUNTIME_CLASSES.path(name="growing"), {"overhead": {"podFixed": {"cpu": "9"}}})
            await admitted(rig, manifest, lambda spec: spec["overhead"])

    rig.relay.intercept = grow_first
    creation = await (await rig.start()).create_pod(rig.namespace, manifest)
    assert creation.pod is None
    assert creation.verdict.reason == "admission changed the pod after its dry run: on n1, too little cpu"
    assert len(await rig.terminating()) == len(await uids(rig)) == 1


@pytest.mark.parametrize(
    ("manifest", "fit", "words"),
    [
        (template({"cpu": "5"}), Fit.DOES_NOT_FIT, "too little cpu"),
        (template({"cpu": "1"}, priorityClassName="high", nodeName="n1"), Fit.DOES_NOT_FIT, "too little cpu"),
        (template(volumes=o.mounts("unbound")), Fit.CANNOT_TELL, "unbound is not bound"),
        (template(resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "t"}]), Fit.CANNOT_TELL, "allocated"),
        (template(schedulerName="volcano"), Fit.CANNOT_TELL, "the scheduler volcano"),
        (template(schedulingGates=[{"name": "example.com/wait"}]), Fit.CANNOT_TELL, "scheduling gate"),
    ],
)
async def test_no_pod_is_made_or_evicted_unless_it_fits(rig, manifest, fit, words):
    await rig.node("n1")
    resident = await rig.pod("resident", {"cpu": "4"}, on="n1")
    await api.create(rig.kube, VOLUME_CLAIMS, o.volume_claim("unbound", namespace=rig.namespace, bound=False))
    creation = await (await rig.start()).create_pod(rig.namespace, manifest, preferred_node="n1")
    assert (creation.pod, creation.verdict.fit) == (None, fit)
    assert words in creation.verdict.reason
    assert await uids(rig) == [resident["metadata"]["uid"]]
    assert await rig.terminating() == set()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"leadership": Fence()}, "does not hold its Lease"),
        ({"namespaces": ("default",)}, "does not place pods in the namespace"),
        ({"wait": False}, "not current"),
    ],
)
async def test_nothing_is_sent_by_a_standby_outside_our_namespaces_or_before_the_first_list(rig, options, words):
    await rig.node("n1")
    creation = await (await rig.start(**options)).create_pod(rig.namespace, template())
    assert creation.verdict.fit is Fit.CANNOT_TELL
    assert words in creation.verdict.reason
    assert rig.relay.writes() == []


async def test_a_quota_that_fills_after_the_dry_run_is_named_and_frees_the_room(rig):
    await rig.node("n1")

    async def fill_the_quota_first(request, _):
        if is_real_creation(request):
            hard = {"hard": {"pods": "0"}}
            quota = {"metadata": {"name": "none", "namespace": rig.namespace}, "spec": hard}
            await api.create(rig.kube, QUOTAS, quota | {"status": hard | {"used": {"pods": "0"}}})
            await eventually(quota_applies)

    async def quota_applies():
        try:
            await rig.kube.create(PODS.path(rig.namespace), template(), {"dryRun": "All"})
        except ApiError as error:
            return "exceeded quota" in str(error)
        return False

    rig.relay.intercept = fill_the_quota_first
    scheduler = await rig.start()
    with pytest.raises(ApiError, match="exceeded quota"):
        await scheduler.create_pod(rig.namespace, template({"cpu": "4"}))
    assert rig.cluster.node_info("n1").pods == ()


@pytest.mark.parametrize("was_stored", [True, False])
async def test_after_a_lost_answer_the_room_is_held_until_the_api_server_says_what_happened(rig, was_stored):
    await rig.node("n1")

    async def lose_it(request, forward):
        if not is_real_creation(request):
            return None
        if was_stored:
            await forward()
        return failure(504)

    rig.relay.intercept = lose_it
    scheduler = await rig.start()
    rig.relay.flowing.clear()
    with pytest.raises(ApiError):
        await scheduler.create_pod(rig.namespace, template({"cpu": "4"}))
    assert rig.cluster.node_info("n1").free("cpu") == 0
    real = await uids(rig)
    assert len(real) == was_stored
    await eventually(lambda: [each.pod.uid for each in rig.cluster.node_info("n1").pods] == real)

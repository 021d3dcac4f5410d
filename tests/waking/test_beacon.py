"""A beacon that cannot run. No node can pull the image that this folder's operator names for it."""

import asyncio

from support.cluster import eventually, is_ready
from support.side_by_side import lengthy, side_by_side
from upswell.kube.resources import DEPLOYMENTS, EVENTS, Resource
from waking.sleeper import LOADING, owner, workload


def containers(pod):
    return [container["name"] for container in pod["spec"]["containers"]]


async def put_to_sleep(tenant):
    await tenant.settled()
    await tenant.resize(0, "web")
    await tenant.asleep()


@side_by_side
async def test_an_image_that_cannot_be_pulled_spoils_one_wake_up_of_each_template(tenant):
    async def wake():
        await tenant.work()
        (pod,) = (await tenant.settled()).values()
        assert containers(pod) == ["server"]

    await tenant.sleeper(beacon=True)
    await wake()
    assert "absent-beacon" in (await tenant.event("BeaconFailed"))["message"]
    await tenant.until(lambda status: status["activation"]["lastWake"]["placement"] == "Scheduler", "web")

    await put_to_sleep(tenant)
    await wake()
    await tenant.until(lambda status: status["activation"]["lastWake"]["placement"] == "Local", "web")

    async def has_failed(times):
        events = await tenant.kube.get(EVENTS.path(tenant.namespace), {"fieldSelector": "reason=BeaconFailed"})
        return sum(event["count"] for event in events["items"]) == times

    assert await has_failed(1)
    await tenant.kube.replace(DEPLOYMENTS.path(tenant.namespace, "web"), workload(version="v2"))
    await tenant.serves("v2")
    await put_to_sleep(tenant)
    await wake()
    await eventually(lambda: has_failed(2))


@side_by_side
async def test_a_pod_that_is_refused_for_its_beacon_is_placed_without_it(tenant):
    limits = {"limits": [{"type": "Container", "min": {"memory": "24Mi"}}]}
    await tenant.kube.create(
        Resource("v1", "limitranges").path(tenant.namespace), {"metadata": {"name": "least"}, "spec": limits}
    )
    await tenant.sleeper(beacon=True)

    name, _ = await tenant.work()

    assert containers((await tenant.settled())[name]) == ["server"]
    assert (await tenant.last_wake())["placement"] == "Local"
    assert "minimum memory usage" in (await tenant.event("BeaconFailed"))["message"]


@side_by_side
@lengthy
async def test_a_pod_whose_beacon_fails_after_the_hand_over_is_replaced(tenant):
    await tenant.sleeper(body=workload(replicas=0, initContainers=[LOADING]), beacon=True, holdTimeout="5m")
    request = asyncio.create_task(tenant.work(timeout=200))
    (first,) = await tenant.pods_are(bool)
    await tenant.pods_are(lambda pods: [(name, owner(pod)) for name, pod in pods.items()] == [(first, "ReplicaSet")])

    async def is_replaced():
        await tenant.open_gate()
        return [(containers(pod), is_ready(pod)) for pod in (await tenant.pods()).values()] == [(["server"], True)]

    await eventually(is_replaced, 60)
    await request
    assert "absent-beacon" in (await tenant.event("BeaconFailed"))["message"]

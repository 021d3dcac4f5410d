"""A wake-up evicts nothing that ordinary scaling would leave alone. The GPUs are an extended resource of one node."""

import asyncio
import contextlib

from support.cluster import eventually, ready_pods
from support.side_by_side import lengthy, side_by_side
from upswell.kube.resources import DEPLOYMENTS, NODES, PRIORITY_CLASSES
from waking.sleeper import LOADING, workload


@contextlib.asynccontextmanager
async def gpus(tenant, count):
    """Gives the bodies of an ordinary model, and the settings of one with a higher priority."""
    kube, gpu, node = tenant.kube, f"example.com/{tenant.namespace}", tenant.rig.cluster.nodes[0].name

    async def is_allocatable():
        return (await kube.get(NODES.path(None, node)))["status"]["allocatable"].get(gpu)

    amounts = {gpu: str(count)}
    await kube.patch(NODES.path(None, node, "status"), {"status": {"capacity": amounts, "allocatable": amounts}})
    await kube.create(PRIORITY_CLASSES.path(), {"metadata": {"name": tenant.namespace}, "value": 1000})
    await eventually(is_allocatable)
    container = {"resources": {"limits": {gpu: "1"}}}
    try:
        yield workload("other", container=container), {"container": container, "priorityClassName": tenant.namespace}
    finally:
        await kube.delete(PRIORITY_CLASSES.path(None, tenant.namespace))


async def start(tenant, body):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
    await ready_pods(tenant.kube, tenant.namespace, "other", 1, timeout=60)
    return list(await tenant.pods("other"))


@side_by_side
async def test_a_model_that_wakes_on_the_last_gpu_does_not_preempt_its_neighbour(tenant):
    async with gpus(tenant, 2) as (other, important):
        neighbour = await start(tenant, other)
        await tenant.sleeper(body=workload(replicas=0, **important))
        assert await tenant.work()
        await tenant.settled()
        assert list(await tenant.pods("other")) == neighbour
        assert (await tenant.last_wake())["placement"] == "Scheduler"


@side_by_side
@lengthy
async def test_nor_does_it_if_the_neighbour_takes_the_twins_room_while_the_first_pod_starts(tenant):
    async with gpus(tenant, 2) as (other, important):
        await tenant.sleeper(body=workload(replicas=0, initContainers=[LOADING], **important))
        request = asyncio.create_task(tenant.work())
        await tenant.pods_are(bool)
        neighbour = await start(tenant, other)
        assert await tenant.open_gate_until(request)
        await tenant.edit("web", activation={"idleAfter": "2s"})
        await tenant.asleep()
        assert list(await tenant.pods("other")) == neighbour


@side_by_side
@lengthy
async def test_two_models_that_wake_together_take_turns_at_the_one_spare_gpu(tenant):
    names = "web", "chat"
    async with gpus(tenant, 4) as (other, important):
        neighbour = await start(tenant, other)
        for name in names:
            await tenant.sleeper(name, body=workload(name, replicas=0, initContainers=[LOADING], **important))
        requests = {name: asyncio.create_task(tenant.work(name=name)) for name in names}
        for name in names:
            await tenant.pods_are(lambda pods: any(pod["status"].get("podIP") for pod in pods.values()), name)
        await asyncio.gather(*(tenant.open_gate_until(request, name) for name, request in requests.items()))
        for name in names:
            await tenant.settled(name=name)
            assert (await tenant.last_wake(name))["placement"] == "Local"
        assert list(await tenant.pods("other")) == neighbour

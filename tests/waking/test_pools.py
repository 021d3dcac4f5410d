"""CapacityPools on real nodes, with kube-scheduler. Each test's GPUs are an extended resource of its own."""

import asyncio
import contextlib
import itertools

from support.cluster import eventually
from support.scaling import conditions
from support.side_by_side import lengthy, side_by_side
from support.specs import activator_source
from upswell.api.autoscaler import API_VERSION
from upswell.kube.errors import ignoring
from upswell.kube.resources import CAPACITY_POOLS, DEPLOYMENTS, NODES, PODS, PRIORITY_CLASSES
from waking.shipping import RolloutDriver, template
from waking.sleeper import IN_FLIGHT, own_tenant, workload


class GpuPool:
    def __init__(self, tenant):
        self.tenant, self.kube, self.gpu = tenant, tenant.kube, f"example.com/{tenant.namespace}"
        self.names = []

    def asking(self, count=1):
        return {"resources": {"limits": {self.gpu: str(count)}}}

    async def equip(self, *counts):
        for node, count in zip(self.tenant.rig.cluster.nodes, counts, strict=False):
            amounts = {self.gpu: str(count)}
            await self.kube.patch(
                NODES.path(None, node.name, "status"), {"status": {"capacity": amounts, "allocatable": amounts}}
            )

    async def create(self, suffix="", **spec):
        spec = {"resource": self.gpu, "namespaces": [self.tenant.namespace], "minHold": "2s", **spec}
        self.names.append(name := self.tenant.namespace + suffix)
        body = {"apiVersion": API_VERSION, "kind": "CapacityPool", "metadata": {"name": name}, "spec": spec}
        await self.kube.create(CAPACITY_POOLS.path(), body)

    async def until(self, check, timeout=60):
        async def passes():
            status = (await self.kube.get(CAPACITY_POOLS.path(None, self.names[0])))["status"]
            assert check(status), status
            return status

        return await eventually(passes, timeout)

    async def has_reason(self, reason):
        status = await self.until(lambda status: conditions(status)["Ready"]["reason"] == reason)
        return conditions(status)["Ready"]["message"]

    async def has_pods(self, **counts):
        def pods(status):
            return {it["name"].partition("/")[2]: it["pods"] for it in status["members"] if it["pods"]}

        return await self.until(lambda status: pods(status) == counts)

    async def model(self, name, tenant=None, gpus=1, **pod_spec):
        body = workload(name, replicas=0, version=name, container=self.asking(gpus), **pod_spec)
        await (tenant or self.tenant).sleeper(name, body=body, sources=[activator_source(target=2)])


@contextlib.asynccontextmanager
async def gpu_pool(tenant, *counts, **spec):
    pool = GpuPool(tenant)
    await pool.equip(*counts)
    await pool.create(**spec)
    try:
        yield pool
    finally:
        for name in pool.names:
            with ignoring(404):
                await tenant.kube.delete(CAPACITY_POOLS.path(None, name))


@contextlib.asynccontextmanager
async def never_pending(tenant):
    """A taker's pod is made only once its room is free."""
    seen, last = set(), set()

    async def watch():
        nonlocal last
        while True:
            pods = (await tenant.kube.get(PODS.path(tenant.namespace)))["items"]
            pending = {pod["metadata"]["name"] for pod in pods if not pod["spec"].get("nodeName")}
            seen.update(pending & last)
            last = pending
            await asyncio.sleep(2)

    task = asyncio.create_task(watch())
    try:
        yield
    finally:
        task.cancel()
    assert not seen


async def test_three_models_share_two_gpus_through_a_change_of_leader_and_lose_no_request(tenant):
    async with (
        own_tenant(tenant.rig) as other,
        gpu_pool(tenant, 2, namespaces=[tenant.namespace, other.namespace]) as pool,
        never_pending(tenant),
    ):
        await asyncio.gather(pool.model("a"), pool.model("b"), pool.model("c", other))
        for caller, name in (tenant, "a"), (tenant, "b"), (other, "c"), (tenant, "a"):
            assert (await caller.work(name=name))[1] == name
        async with RolloutDriver(tenant, "a").load(clients=6, seconds=0.5) as results:
            await pool.has_pods(a=2)
            await tenant.rig.kill_operator()
            await tenant.rig.start_operator()
            held = await tenant.holds("CapacityPool", "a")
            assert (held["capacityPool"]["granted"], await tenant.replicas("a")) == (2, 2)
            assert (await other.work(name="c"))[1] == "c"
            status = await pool.has_pods(a=1, c=1)
        assert results.keys() == {"a"}
        assert (status["capacity"], status["used"]) == (2, 2)
        last = status["recentYields"][-1]
        assert (last["from"], last["to"], last["cause"]) == (f"{tenant.namespace}/a", f"{other.namespace}/c", "Share")
        assert "a member in another namespace gave up a pod for it" in (await other.event("RoomMade"))["message"]
        assert other.namespace not in str([await tenant.event("Yielded"), await tenant.status("a")])


@side_by_side
@lengthy
async def test_two_busy_models_take_turns_at_one_gpu(tenant):
    async with gpu_pool(tenant, 1, minHold="3s") as pool:
        await asyncio.gather(pool.model("a"), pool.model("b"))
        async with RolloutDriver(tenant, "a").load(clients=2) as a, RolloutDriver(tenant, "b").load(clients=2) as b:
            status = await pool.until(lambda status: len(status["recentYields"]) >= 3, 90)
        assert (a.keys(), b.keys()) == ({"a"}, {"b"})
        assert {it["cause"] for it in status["recentYields"]} == {"Turn"}
        assert all(one["to"] == two["from"] for one, two in itertools.pairwise(status["recentYields"]))


@side_by_side
@lengthy
async def test_a_large_pod_gets_a_whole_node_and_a_pod_outside_the_pool_stays(tenant):
    nodes = [node.name for node in tenant.rig.cluster.nodes]
    async with gpu_pool(tenant, 2, 2) as pool:
        outsider = workload("outsider", container=pool.asking(), nodeSelector={"kubernetes.io/hostname": nodes[0]})
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), outsider)
        await asyncio.gather(pool.model("small"), pool.model("large", gpus=2))
        await pool.until(lambda status: status["capacity"] == 3)
        theirs = list(await tenant.pods("outsider"))
        async with RolloutDriver(tenant, "small").load(clients=8, seconds=0.5) as results:
            await pool.has_pods(small=3)
            await tenant.work(name="large")
            places = [
                [it["spec"]["nodeName"] for it in (await tenant.pods(name)).values()] for name in ("small", "large")
            ]
        assert (places, results.keys()) == ([[nodes[0]], [nodes[1]]], {"small"})
        assert list(await tenant.pods("outsider")) == theirs


@side_by_side
@lengthy
async def test_a_revision_is_shipped_in_a_full_pool(tenant):
    web = RolloutDriver(tenant)
    async with gpu_pool(tenant, 2) as pool:
        await pool.model("other")
        await web.create(template=template("v1", container=pool.asking()), swapAfter="2s")
        await web.serves({"web-1": 100})
        async with web.load(clients=2) as results, RolloutDriver(tenant, "other").load(clients=1) as others:
            await pool.has_pods(**{"web-1": 1, "other": 1})
            theirs = list(await tenant.pods("other"))
            await web.edit(template=template("v2", container=pool.asking()))
            await web.serves({"web-2": 100})
            assert list(await tenant.pods("other")) == theirs
        assert (results.keys(), others.keys()) == ({"v1", "v2"}, {"other"})


@side_by_side
@lengthy
async def test_a_faulty_pool_takes_nothing_and_without_one_pods_stay_pending(tenant):
    async with gpu_pool(tenant) as pool:
        assert pool.gpu in await pool.has_reason("NoNodes")
        await pool.equip(1)
        await asyncio.gather(pool.model("a"), pool.model("b"))
        await tenant.edit("a", minReplicas=1)
        await pool.has_pods(a=1)
        first = list(await tenant.pods("a"))
        await tenant.edit("b", minReplicas=1)
        assert "minReplicas take 2" in await pool.has_reason("FloorsExceedCapacity")
        await tenant.edit("b", minReplicas=0)
        request = asyncio.create_task(tenant.work(name="b"))
        await tenant.until(lambda status: "until its CapacityPool has room" in status["activation"]["message"], "b")
        await pool.create("-second")
        assert f"{tenant.namespace}-second also divides" in await pool.has_reason("Overlap")
        await tenant.reaches(1, "b")
        for name in pool.names:
            await tenant.kube.delete(CAPACITY_POOLS.path(None, name))
        await tenant.until(lambda status: "capacityPool" not in status, "a")
        assert list(await tenant.pods("a")) == first
        await pool.equip(2)
        assert (await request)[1] == "b"


@side_by_side
@lengthy
async def test_an_idle_model_behind_a_selector_yields_and_is_woken_again(tenant):
    async with gpu_pool(tenant, 1) as pool:
        body = workload("a", replicas=0, version="a", container=pool.asking(), start=f"eval {IN_FLIGHT}")
        await asyncio.gather(tenant.sleeper("a", selector=True, body=body), pool.model("b"))
        for name in "aba":
            assert (await tenant.work(name=name))[1] == name
        status = await pool.until(lambda status: len(status["recentYields"]) == 2)
        assert (status["recentYields"][0]["from"], status["recentYields"][0]["cause"]) == (
            f"{tenant.namespace}/a",
            "Idle",
        )


@side_by_side
@lengthy
async def test_a_higher_priority_takes_both_gpus_from_a_busy_model_whose_requests_are_held(tenant):
    await tenant.kube.create(PRIORITY_CLASSES.path(), {"metadata": {"name": tenant.namespace}, "value": 10})
    async with gpu_pool(tenant, 2) as pool:
        await asyncio.gather(pool.model("low"), pool.model("high", priorityClassName=tenant.namespace))
        async with RolloutDriver(tenant, "low").load(clients=1) as low:
            await pool.has_pods(low=1)
            async with RolloutDriver(tenant, "high").load(clients=6, seconds=0.5) as high:
                status = await pool.has_pods(high=2)
        assert (low.keys(), high.keys()) == ({"low"}, {"high"})
        assert [it["cause"] for it in status["recentYields"]] == ["Priority"]
    await tenant.kube.delete(PRIORITY_CLASSES.path(None, tenant.namespace))


@side_by_side
async def test_a_limit_above_the_nodes_leaves_a_pod_pending_and_a_lower_one_takes_a_pod(tenant):
    async with gpu_pool(tenant, 1, limit=2) as pool:
        await asyncio.gather(pool.model("a"), tenant.sleeper("plain"))
        async with RolloutDriver(tenant, "a").load(clients=8, seconds=0.5) as results:
            await tenant.until(lambda status: status["capacityPool"]["wanted"] > 2, "a")
            await tenant.pods_are(lambda pods: sorted("nodeName" in it["spec"] for it in pods.values()) == [0, 1], "a")
            await tenant.work(name="plain")
            assert "capacityPool" not in await tenant.status("plain")
            await tenant.reaches(2, "a")
            await pool.equip(2)
            await pool.has_pods(a=2)
            await tenant.kube.patch(CAPACITY_POOLS.path(None, pool.names[0]), {"spec": {"limit": 1}})
            status = await pool.has_pods(a=1)
        assert ([it["cause"] for it in status["recentYields"]], results.keys()) == (["Limit"], {"a"})

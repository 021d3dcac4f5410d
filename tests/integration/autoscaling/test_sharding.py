"""Several real replicas on one API server, which join, stop, crash, freeze and disagree."""

import asyncio
import contextlib
import signal

import pytest

from support.cluster import deployment, eventually, operator_process
from support.pages import serving_pages
from support.relay import Relay
from support.scaling import fresh_tenant
from support.side_by_side import Crowd, side_by_side
from upswell.control.sharding import membership
from upswell.kube.resources import DEPLOYMENTS, LEASES
from upswell.sources.exposition import find_lines

NAMES = [f"model-{number}" for number in range(24)]


@pytest.fixture(scope="module")
def crowd(request, kube):
    return Crowd(request, at_once=3, tenant=lambda: fresh_tenant(kube), endpoint=serving_pages)


def replica(kubeconfig, tenant, shards=6):
    flags = "--allow-local-endpoints", "--no-placement", f"--shards={shards}"
    return operator_process(kubeconfig, *flags, "-n", tenant.namespace, "--lease-namespace", tenant.namespace)


async def autoscale_all(tenant, endpoint, *, load, **spec):
    """The Deployments are paused, so that their counts cost no pods."""
    endpoint.set(load)
    for name in NAMES:
        body = deployment(name, 1)
        body["spec"]["paused"] = True
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
        await tenant.autoscale(
            endpoint.source(),
            name=name,
            scalingStrategy="APA",
            maxReplicas=10,
            behavior={"maxScaleUpRate": 100},
            **spec,
        )


async def all_reach(tenant, count):
    for name in NAMES:
        await tenant.reaches(count, name, timeout=60)


async def series(operator, name):
    return find_lines((await operator.get("/metrics"))[1].encode(), name).series


async def owned(operator):
    return {it.labels["name"] for it in await series(operator, "upswell_max_pods")}


async def until_shared(*operators, shards=6):
    """Returns each one's autoscalers, once the shards are even and every autoscaler has exactly one owner."""

    async def is_shared():
        assert [(await series(it, "upswell_owned_shards"))[0].value for it in operators] == [
            shards / len(operators)
        ] * len(operators)
        shares = [await owned(it) for it in operators]
        assert sorted(name for share in shares for name in share) == sorted(NAMES)
        return shares

    return await eventually(is_shared, 60, interval=0.25)


async def shard_leases(tenant):
    found = (await tenant.kube.get(LEASES.path(tenant.namespace)))["items"]
    return {
        it["metadata"]["name"]: it["metadata"]["resourceVersion"] for it in found if "shard" in it["metadata"]["name"]
    }


@side_by_side
async def test_a_newcomer_takes_only_its_part_and_the_windows_go_with_it(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=40, observeWindowSeconds=600)
    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(replica(cluster.kubeconfig, tenant))
        await all_reach(tenant, 4)
        endpoint.set(0)  # A replica that started afresh would have seen nothing else.
        second = await stack.enter_async_context(replica(cluster.kubeconfig, tenant))
        halves = await until_shared(first, second)
        third = await stack.enter_async_context(replica(cluster.kubeconfig, tenant))
        thirds = await until_shared(first, second, third)
        assert all(now <= before for now, before in zip(thirds, halves, strict=False))
        assert [(await series(it, "upswell_owned_autoscalers"))[0].value for it in (first, second, third)] == [
            *map(len, thirds)
        ]

        await first.process.stop(grace=20)
        assert all(now >= before for now, before in zip(await until_shared(second, third), thirds[1:], strict=True))
        at_rest = await shard_leases(tenant)

        async def remembers_the_load():
            averages = [it.value for each in (second, third) for it in await series(each, "upswell_stable_value")]
            return len(averages) == len(NAMES) and averages

        assert min(await eventually(remembers_the_load)) > 0
        endpoint.set(10**6)
        await all_reach(tenant, 10)
        assert await shard_leases(tenant) == at_rest


@side_by_side
async def test_the_shards_of_a_crashed_leader_are_taken_and_shrink_nothing(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=40, observeWindowSeconds=600)
    async with replica(cluster.kubeconfig, tenant) as first:
        await all_reach(tenant, 4)
        async with replica(cluster.kubeconfig, tenant) as second:
            lost, _ = await until_shared(first, second)
            await first.process.stop()
            endpoint.set(0)
            for name in lost:
                await tenant.until(lambda status: status["metrics"][0]["stable"] == 0, name, timeout=120)
                assert ((await tenant.status(name))["hold"]["reason"], await tenant.replicas(name)) == ("WarmUp", 4)
            assert "leading as" in second.log


@side_by_side
async def test_a_frozen_replica_writes_nothing_when_it_resumes_and_joins_again(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=20)
    async with (
        Relay(cluster).running() as relay,
        replica(cluster.kubeconfig, tenant) as other,
        replica(relay.kubeconfig, tenant) as frozen,
    ):
        await all_reach(tenant, 2)
        await until_shared(other, frozen)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            await eventually(lambda: "has been silent" in other.log, 60)
            endpoint.set(50)
            await all_reach(tenant, 5)
            relay.calls.clear()
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        await until_shared(other, frozen)
        writes = [path for _, method, path in relay.calls if method != "GET"]
        first_claim = next(number for number, path in enumerate(writes) if "-shard-" in path)
        assert all("/leases" in path for path in writes[:first_claim])


@side_by_side
async def test_a_replica_with_another_number_of_shards_waits_for_the_last_of_the_others(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=20)
    async with replica(cluster.kubeconfig, tenant) as first, replica(cluster.kubeconfig, tenant) as second:
        await until_shared(first, second)
        async with replica(cluster.kubeconfig, tenant, shards=4) as odd:
            await eventually(lambda: "this replica has --shards=4, and those that act have 6" in odd.log)
            await first.process.stop(grace=20)
            await until_shared(second)
            assert (await owned(odd), (await series(odd, "upswell_shards_refused"))[0].value) == (set(), 1)
            await second.process.stop(grace=20)
            await until_shared(odd, shards=4)
            endpoint.set(30)
            await all_reach(tenant, 3)


@side_by_side
async def test_deleted_leases_are_made_again(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=20)
    async with replica(cluster.kubeconfig, tenant) as first, replica(cluster.kubeconfig, tenant) as second:
        await until_shared(first, second)
        await tenant.kube.delete(LEASES.path(tenant.namespace))
        await asyncio.gather(*(eventually(lambda it=it: "joins them again" in it.log) for it in (first, second)))
        await until_shared(first, second)
        endpoint.set(30)
        await all_reach(tenant, 3)
        assert "Traceback" not in first.log + second.log


@side_by_side
async def test_an_outage_of_the_api_server_costs_no_replica_its_shards(cluster, tenant, endpoint):
    await autoscale_all(tenant, endpoint, load=20)
    async with (
        Relay(cluster).running() as relay,
        replica(relay.kubeconfig, tenant) as first,
        replica(relay.kubeconfig, tenant) as second,
    ):
        shares, leases = await until_shared(first, second), await shard_leases(tenant)
        relay.cut()
        await asyncio.sleep(membership.DURATION + 0.5)  # The length of the outage is what is tested.
        relay.mend()
        endpoint.set(30)
        await all_reach(tenant, 3)
        assert (await until_shared(first, second), await shard_leases(tenant)) == (shares, leases)

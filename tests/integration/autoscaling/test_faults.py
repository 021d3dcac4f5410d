"""The operator is killed, cut off and replaced."""

import asyncio
import json
import os
import signal

import pytest
from aiohttp import web

from support.cluster import annotate, eventually, operator_process, ready_pods
from support.pages import serving_pages
from support.relay import Relay
from support.scaling import fresh_tenant
from support.side_by_side import Crowd, side_by_side
from support.specs import pod_source
from upswell.kube.client import KubeClient
from upswell.kube.informer import Informer
from upswell.kube.resources import LEASES, PODS


@pytest.fixture(scope="module")
def crowd(request, kube):
    """Apart from the folder's, whose operator would serve these tests' namespaces too."""
    return Crowd(request, tenant=lambda: fresh_tenant(kube), endpoint=serving_pages)


def flags(tenant, *more):
    return (
        "--allow-local-endpoints",
        "--no-placement",
        "-n",
        tenant.namespace,
        "--lease-namespace",
        tenant.namespace,
        *more,
    )


@side_by_side
async def test_an_operator_killed_under_load_and_restarted_shrinks_nothing(cluster, tenant, endpoint):
    alone = flags(tenant, "--no-leader-election", "--log-format", "json")
    endpoint.set(60)
    async with operator_process(cluster.kubeconfig, *alone) as first:
        for strategy in "KPA", "APA":
            await tenant.deploy(strategy.lower(), replicas=3)
            await tenant.autoscale(
                endpoint.source(), name=strategy.lower(), scalingStrategy=strategy, observeWindowSeconds=120
            )
        for name in "kpa", "apa":
            await tenant.until(lambda status: status["readyPods"] == 6, name)
        os.kill(first.pid, signal.SIGKILL)
    scaled = [entry for entry in map(json.loads, first.log.splitlines()) if entry.get("event") == "scaled"]
    assert sorted((entry["name"], entry["from"], entry["to"]) for entry in scaled) == [("apa", 3, 6), ("kpa", 3, 6)]

    endpoint.set(0)  # The worst moment: all that the new process ever sees is a lull.
    async with operator_process(cluster.kubeconfig, *alone):
        for name in "kpa", "apa":
            status = await tenant.holds("WarmUp", name)
            assert (status["metrics"][0]["stable"], await tenant.replicas(name)) == (0, 6)
            assert await tenant.steps(name) == [(3, 6)]


@side_by_side
async def test_a_leader_that_cannot_renew_stops_before_another_starts(cluster, tenant, endpoint):
    await tenant.deploy()
    endpoint.set(20)
    await tenant.autoscale(endpoint.source(), observeWindowSeconds=600)
    whole = flags(tenant, "--shards=1")  # So the second has no share until the first loses its own.
    async with Relay(cluster).running() as relay, operator_process(relay.kubeconfig, *whole) as first:
        await tenant.reaches(2)
        async with operator_process(cluster.kubeconfig, *whole) as second:
            await eventually(lambda: "standing by" in second.log)
            relay.cut()
            endpoint.set(90)
            await eventually(lambda: "leading as" in second.log)
            assert "upswell_leader 0.0" in (await first.get("/metrics"))[1]
            assert (await first.get("/healthz"))[0] == 200
            await tenant.reaches(9)

            relay.mend()
            await eventually(lambda: "standing by" in first.log)
            assert first.log.count("scaled") == 1
        await eventually(lambda: first.log.count("leading as") == 2)
    assert "handed over the Lease" in first.log
    lease = await tenant.kube.get(LEASES.path(tenant.namespace, "upswell"))
    assert (lease["spec"].get("holderIdentity", ""), lease["spec"]["leaseTransitions"]) == ("", 2)


@side_by_side
async def test_load_that_moves_to_pods_which_a_stalled_watch_hides_is_no_lull(cluster, tenant):
    (old,) = await tenant.deploy(page="load 5\n")
    await tenant.autoscale(pod_source(), maxReplicas=2)
    alone = flags(tenant, "--no-leader-election")
    async with Relay(cluster).running() as relay, operator_process(relay.kubeconfig, *alone):
        await tenant.until(lambda status: status["metrics"][0]["stable"] == 5)
        relay.flowing.clear()
        await annotate(tenant.kube, old, {"metrics-page": "load 20\n"})
        for pod in await ready_pods(tenant.kube, tenant.namespace, "chat", 2):
            is_old = pod["metadata"]["uid"] == old["metadata"]["uid"]
            await annotate(tenant.kube, pod, {"metrics-page": f"load {0 if is_old else 20}\n"})
        await tenant.holds("MissingMetrics")
        assert await tenant.steps() == [(1, 2)]


@side_by_side
async def test_after_a_cut_one_short_watch_confirms_the_view_of_a_quiet_kind(cluster, tenant):
    lengths = []

    async def note(request, _):
        if "watch" in request.query:
            lengths.append(request.query["timeoutSeconds"])

    async with Relay(cluster).running() as relay, await KubeClient.connect(relay.kubeconfig) as client:
        relay.intercept = note
        watch = Informer(client, PODS, namespace=tenant.namespace)
        watching = asyncio.create_task(watch.run())
        try:
            await eventually(lambda: lengths)
            relay.cut()
            await eventually(lambda: watch.problem)
            relay.mend()
            await eventually(lambda: lengths[-2:] == ["1", "15"])
        finally:
            watching.cancel()


@side_by_side
async def test_a_version_that_the_server_cannot_get_past_is_left_by_a_new_list(cluster, tenant):
    stuck, seen = [], []

    async def fail_at_the_first_version(request, _):
        if "watch" in request.query:
            stuck.append(request.query["resourceVersion"])
            if stuck[-1] == stuck[0]:
                return web.Response(text=json.dumps({"type": "ERROR", "object": {"code": 500}}) + "\n")
        return None

    async with Relay(cluster).running() as relay, await KubeClient.connect(relay.kubeconfig) as client:
        relay.intercept = fail_at_the_first_version
        watch = Informer(client, PODS, namespace=tenant.namespace)
        watch.subscribe(seen.append, lambda _: None)
        watching = asyncio.create_task(watch.run())
        try:
            await eventually(lambda: stuck)
            await tenant.deploy()
            await eventually(lambda: seen and watch.synced())
        finally:
            watching.cancel()


@side_by_side
async def test_a_loopback_endpoint_is_refused_without_the_flag_but_pods_are_read(cluster, tenant, endpoint):
    await tenant.deploy(page="load 25\n")
    await tenant.autoscale(endpoint.source(), pod_source(), maxReplicas=3)
    async with operator_process(cluster.kubeconfig, "--no-leader-election", "-n", tenant.namespace):
        condition = await tenant.condition("MetricsAvailable", "ScrapeFailed")
        assert "--allow-local-endpoints" in condition["message"]
        await tenant.reaches(3)
    assert not endpoint.hits

"""Going to sleep, shrinking, and what keeps a target awake."""

import asyncio
import itertools

from support.cluster import eventually, ready_pods
from support.side_by_side import lengthy, side_by_side
from support.specs import activator_source, pod_source
from upswell.kube.resources import DEPLOYMENTS, SERVICES
from waking.sleeper import pausing, workload


@side_by_side
@lengthy
async def test_with_a_selector_the_activators_are_in_the_path_only_around_sleep(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload())
    ports = [
        {"name": "http", "port": 80, "targetPort": "http"},
        {"name": "raw", "port": 81, "targetPort": 8001, "appProtocol": "tcp"},
    ]
    await tenant.expose(selector=True, ports=ports)
    service = await tenant.kube.get(SERVICES.path(tenant.namespace, "web"))
    await tenant.activate(selector=True, idleAfter="4s", ignorePaths=["/health"])
    await tenant.asleep()
    assert "preStop" in (await tenant.status("web"))["warnings"][0]
    ours = await tenant.slice()
    assert [port["name"] for port in ours["ports"]] == ["http", "raw"]
    assert ours["metadata"]["ownerReferences"][0]["uid"] == service["metadata"]["uid"]
    await eventually(tenant.has_no_container)  # The old pod answers for as long as it runs.
    assert [(await tenant.get("/health"))[0] for _ in range(5)] == [200] * 5
    assert await tenant.replicas("web") == 0

    first, _ = await tenant.work(port=81)

    async def is_used_directly():
        assert (await tenant.work())[0] == first
        return not (await tenant.slice())["endpoints"]

    await eventually(is_used_directly)
    # Direct requests keep it awake for two idle periods.
    for _ in range(16):
        assert (await tenant.work(0.5))[0] == first
    await tenant.asleep()
    await tenant.has_taken((1, 0), (0, 1), (1, 0))
    assert await tenant.kube.get(SERVICES.path(tenant.namespace, "web")) == service


@side_by_side
async def test_a_leaving_activator_stays_in_the_slice_as_terminating_until_its_connection_ends(tenant, rig):
    async def listed():
        return {it["nodeName"]: it["conditions"] for it in (await tenant.slice())["endpoints"] or ()}

    async def lists(expected):
        return await listed() == expected

    await tenant.sleeper(selector=True)
    node = rig.cluster.nodes[1].name
    request = asyncio.create_task(tenant.work("gate", **await tenant.via_activator(node)))
    await eventually(lambda: lists({node: {"ready": False, "serving": True, "terminating": True}}), 60)
    assert not request.done()
    assert await tenant.open_gate_until(request)
    await eventually(lambda: lists({}))


@side_by_side
@lengthy
async def test_a_request_at_any_moment_of_falling_asleep_is_served(tenant):
    async def request_at(name, moment, selector):
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), pausing(name, 3))
        await tenant.expose(name, selector)
        await ready_pods(tenant.kube, tenant.namespace, name, 1, timeout=60)
        await tenant.activate(name, selector, idleAfter="3s")
        await eventually(moment(name), timeout=60, interval=0.05)
        assert await tenant.work(name=name)

    def is_in_the_path(name):
        async def check():
            return (ours := await tenant.slice(name)) and ours["endpoints"] and await tenant.answers("/health", name)

        return check

    def is_written_zero(name):
        async def check():
            return await tenant.replicas(name) == 0

        return check

    def has_lost_its_pod(name):
        async def check():
            return not await tenant.pods(name)

        return check

    cases = itertools.product([is_in_the_path, is_written_zero, has_lost_its_pod], [False, True])
    await asyncio.gather(*(request_at(f"web-{number}", *case) for number, case in enumerate(cases)))


@side_by_side
async def test_a_scale_down_spares_the_busy_pod_and_lets_a_leaving_one_finish(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(replicas=3))
    await tenant.expose()
    await tenant.activate(spec={"minReplicas": 3}, maxConcurrency=1)
    await ready_pods(tenant.kube, tenant.namespace, "web", 3, timeout=60)
    await eventually(lambda: tenant.answers("/health"))
    requests = asyncio.gather(tenant.work("gate"), tenant.work("gate"))
    busy = await tenant.at_work(2)

    await tenant.edit("web", minReplicas=1)
    await tenant.until(lambda status: (status["hold"]["reason"], status["actualScale"]) == ("Draining", 2), "web")
    assert set(await tenant.pods_are(lambda pods: len(pods) == 2)) == busy
    assert {name for name, _ in await tenant.open_gate_until(requests)} == busy
    await tenant.reaches(1, "web")


@side_by_side
async def test_without_activation_the_pods_own_metrics_say_which_is_idle(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(replicas=3))
    pods = await ready_pods(tenant.kube, tenant.namespace, "web", 3, timeout=60)
    busy = max(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["uid"]))
    await tenant.autoscale(pod_source("hits_total", 1000, path="/cgi-bin/metrics"), name="web", minReplicas=3)

    async def is_seen_to_work():
        await tenant.work(address=busy["status"]["podIP"], port=8000)
        return (await tenant.status("web"))["metrics"][0]["stable"]

    async def has_shrunk():
        await tenant.work(address=busy["status"]["podIP"], port=8000)
        return list(await tenant.pods()) == [busy["metadata"]["name"]]

    await eventually(is_seen_to_work)
    await tenant.edit("web", minReplicas=1)
    await eventually(has_shrunk)


@side_by_side
@lengthy
async def test_what_cannot_be_woken_stays_awake_and_a_condition_says_why(tenant):
    async def refused(name, reason, service, selector=True, replicas=0, **activation):
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(name, replicas))
        if service is not None:
            await tenant.expose(name, **{"selector": selector} | service)
        await tenant.activate(name, selector, **activation)
        assert (await tenant.condition("AbleToSleep", reason, name, timeout=90))["status"] == "False"
        await tenant.reaches(1, name)
        return name

    stranger = workload("stranger")
    stranger["spec"]["template"]["metadata"]["labels"]["tier"] = "all"
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), stranger)
    for name, tier in ("shared", "all"), ("wrong", "none"):
        spec = {"selector": {"tier": tier}, "ports": [{"port": 80}]}
        await tenant.kube.create(SERVICES.path(tenant.namespace), {"metadata": {"name": name}, "spec": spec})
    await tenant.sleeper("owned")
    wrong_port = {"ports": [{"port": 80, "targetPort": 9999}]}
    names = await asyncio.gather(
        refused("missing", "ServiceNotFound", None),
        refused("headless", "HeadlessService", {"clusterIP": "None"}),
        refused("external", "ExternalNameService", {"type": "ExternalName", "externalName": "example.invalid"}),
        refused("local", "LocalTrafficPolicy", {"internalTrafficPolicy": "Local"}),
        refused("unready", "PublishesNotReady", {"publishNotReadyAddresses": True}),
        refused("udp", "UnsupportedProtocol", {"ports": [{"port": 53, "protocol": "UDP"}]}),
        refused("wrong", "WrongService", None, replicas=1),
        refused("shared", "SharedService", None),
        refused("unknown", "IdlenessUnknown", {}, replicas=1, idleMetric=None),
        refused("unreached", "PodsUnreachable", wrong_port, selector=False, replicas=1),
    )
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload("second", 0))
    await tenant.autoscale(activator_source(), name="second", minReplicas=0, activation={"service": "owned"})
    assert "owned" in (await tenant.condition("Ready", "ServiceTaken", "second"))["message"]
    assert [await tenant.replicas(name) for name in names] == [1] * len(names)
    assert await tenant.slice("headless") is None

"""Standby on real nodes, whose kubelets resize pods in place."""

import asyncio
import itertools

from support.cluster import eventually, is_ready, ready_pods
from support.scaling import conditions
from support.side_by_side import lengthy, side_by_side
from support.specs import activator_source
from upswell.api.quantity import parse_quantity
from upswell.kube.resources import NODES, PODS, STATEFUL_SETS, Resource
from upswell.sandbox.real_nodes.images import BUSYBOX
from waking.shipping import RolloutDriver
from waking.standby import (
    GUARANTEED,
    HOOKS,
    StandbyWorkload,
    asked_for,
    engine,
    mark,
    requests,
    restarts,
    script,
    server,
)

CYCLES = 50
LIMIT_RANGES, QUOTAS = Resource("v1", "limitranges"), Resource("v1", "resourcequotas")
MOMENTS = (
    lambda pod: mark(pod) and "suspending" in mark(pod),
    lambda pod: asked_for(pod) == "10m",
    lambda pod: requests(pod)["server"] == "10m",
)
"""During the hook, during the shrink, and on standby."""


def idler(name, cpu, **fields):
    return {"name": name, "image": BUSYBOX, "resources": {"requests": {"cpu": cpu}}, **fields}


@side_by_side
@lengthy
async def test_fifty_cycles_lose_no_request_that_lands_during_the_hook_or_the_shrink(tenant):
    async def cycle(name, count, **options):
        web = await StandbyWorkload(tenant, name).create(
            server(name, hooks=engine(suspending="sleep 0.5"), **options), **HOOKS
        )
        for moment in itertools.islice(itertools.cycle(MOMENTS), count):
            # A moment that this machine was too busy to see has become the last one.
            await web.until(lambda pod, moment=moment: moment(pod) or MOMENTS[-1](pod), 90, 0.05)
            assert await asyncio.gather(*(web.work() for _ in range(3))) == [web.pod_name] * 3
            await web.while_called(web.is_whole())
        await web.rests(server="10m")
        calls = await web.calls()
        assert calls == ["POST suspend", "POST resume"] * (len(calls) // 2) + ["POST suspend"]
        assert (restarts(await web.pod()), await tenant.steps(name)) == (0, [])
        return len(calls) // 2

    each = CYCLES // 2
    assert sum(await asyncio.gather(cycle("burstable", each), cycle("guaranteed", each, resources=GUARANTEED))) > each


@side_by_side
async def test_behind_a_selector_every_container_shrinks_and_a_direct_request_grows_them_back(tenant):
    body = server(initContainers=[idler("sidecar", "60m", restartPolicy="Always")])
    restarting = idler("fixed", "5m", resizePolicy=[{"resourceName": "cpu", "restartPolicy": "RestartContainer"}])
    body["spec"]["template"]["spec"]["containers"] += [idler("helper", "40m"), restarting]
    web = await StandbyWorkload(tenant).create(body, selector=True, cpu="20m")

    status = await web.rests(server="10m", sidecar="6m", helper="4m", fixed="5m")
    assert status["message"] == "it requests 25m of CPU; it sleeps after 1h without a request"
    assert (await web.pod())["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1"}
    assert not (await tenant.slice())["endpoints"]
    pod = await web.while_called(web.is_whole(server="100m", sidecar="60m", helper="40m", fixed="5m"))
    assert restarts(pod) == 0

    await web.rests(server="10m")
    await tenant.edit("web", activation={"idleAfter": "3s"})
    await tenant.asleep()
    await eventually(tenant.has_no_container, 60)  # The old pod answers for as long as it runs.
    assert await web.work() != web.pod_name


@side_by_side
async def test_clients_cannot_call_a_hook_and_a_suspended_target_still_goes_to_sleep(tenant):
    web = await StandbyWorkload(tenant).create(**HOOKS)
    assert (await web.rests(server="10m"))["message"].startswith("it is suspended, and it requests 10m of CPU")

    for path in "/cgi-bin/resume", "/cgi-bin//%72esume/?x", "/cgi-bin/suspend":
        assert (await tenant.get(path))[0] == 403
    assert await tenant.get("/health") == (200, "ok\n")
    calls = await web.calls()
    assert calls[-1] == "POST suspend"

    await tenant.edit("web", activation={"standby": {"cpu": "30m"}})
    await web.rests(server="30m")
    assert await web.calls() == [*calls, "POST resume", "POST suspend"]
    await tenant.edit("web", activation={"idleAfter": "2s"})
    await tenant.asleep()
    await tenant.edit("web", activation={"idleAfter": "1h"})
    web.pod_name = await web.work()
    await tenant.last_wake()
    await web.rests(server="30m")
    assert (await web.calls())[-1] == "POST suspend"


@side_by_side
async def test_a_resume_that_fails_or_hangs_has_the_pod_replaced_while_the_request_is_held(tenant):
    async def is_replaced(name, resuming, cause):
        body = server(name, hooks=engine(resuming=resuming))
        web = await StandbyWorkload(tenant, name).create(body, hookTimeout="5s", **HOOKS)
        await web.rests()
        assert await web.work() != web.pod_name
        assert cause in (await tenant.condition("AbleToStandBy", "HookFailed", name))["message"]
        # The next pod goes on standby without the hooks.
        (web.pod_name,) = await tenant.settled(name=name)
        await web.rests(server="10m")
        assert await web.calls() == []

    await asyncio.gather(
        is_replaced("failing", r'printf "Status: 500 No memory\r\n\r\n"; exit', "status 500"),
        is_replaced("hanging", "sleep 600", "did not answer within hookTimeout"),
    )
    assert "requests are held" in (await tenant.event("PodReplaced"))["message"]


@side_by_side
async def test_a_pod_that_lacks_the_suspend_hook_is_kept_and_only_shrinks(tenant):
    web = await StandbyWorkload(tenant).create(suspend={"path": "/cgi-bin/absent"}, resume=HOOKS["resume"])

    assert "status 404" in (await tenant.condition("AbleToStandBy", "HookFailed", "web", 60))["message"]
    await web.rests(server="10m")
    assert (await web.work(), await web.calls()) == (web.pod_name, [])


@side_by_side
async def test_a_guaranteed_pod_keeps_the_cpu_that_its_probes_need(tenant):
    """The probe takes tens of milliseconds of CPU, which at 10m would be seconds."""
    slow = script("slow", "i=0; while [ $i -lt 10000 ]; do i=$((i+1)); done")
    probe = {"httpGet": {"path": "/cgi-bin/slow", "port": 8000}, "periodSeconds": 4, "timeoutSeconds": 4}
    resources = {kind: {"cpu": "500m", "memory": "32Mi"} for kind in ("requests", "limits")}
    body = server(resources=resources, hooks=engine() + slow, container={"readinessProbe": probe})
    web = await StandbyWorkload(tenant).create(body)

    await web.rests()
    pod = await web.until(lambda pod: requests(pod)["server"] == asked_for(pod) != "500m")
    assert parse_quantity(asked_for(pod)) > parse_quantity("10m")
    assert (await tenant.get("/cgi-bin/slow", address=pod["status"]["podIP"], port=8000, timeout=4))[0] == 200
    assert is_ready(await web.pod())


@side_by_side
async def test_a_limit_range_that_refuses_the_shrink_leaves_the_pod_serving(tenant):
    least = {"metadata": {"name": "least"}, "spec": {"limits": [{"type": "Container", "min": {"cpu": "50m"}}]}}
    await tenant.kube.create(LIMIT_RANGES.path(tenant.namespace), least)
    web = await StandbyWorkload(tenant).create()

    assert "minimum cpu" in (await tenant.condition("AbleToStandBy", "ResizeRefused", "web", 60))["message"]
    await web.is_whole(server="100m")
    assert await web.work() == web.pod_name
    await tenant.condition("Ready", "Scaling", "web")

    await tenant.edit("web", activation={"standby": {"cpu": "50m"}})
    await web.rests(server="50m")
    await tenant.condition("AbleToStandBy", "Armed", "web")


@side_by_side
async def test_a_quota_that_refuses_the_growth_leaves_the_pod_serving_until_there_is_room(tenant):
    web = await StandbyWorkload(tenant).create(**HOOKS)
    await web.rests(server="10m")
    await tenant.limit({"requests.cpu": "50m"})

    blocked = await web.while_called(tenant.condition("AbleToStandBy", "GrowthBlocked", "web", 60))
    assert "exceeded quota" in blocked["message"]

    await tenant.kube.delete(QUOTAS.path(tenant.namespace, "limit"))
    await web.while_called(web.is_whole(server="100m"))
    assert await tenant.steps("web") == []


@side_by_side
async def test_settings_that_can_never_work_are_refused_with_the_cause(tenant):
    large, bypassed = await asyncio.gather(
        StandbyWorkload(tenant, "large").create(cpu="1"),
        StandbyWorkload(tenant, "bypassed").create(selector=True, **HOOKS),
    )

    assert "above the 100m" in (await tenant.condition("Ready", "InvalidStandby", "large"))["message"]
    assert "take the selector off" in (await tenant.condition("Ready", "InvalidStandby", "bypassed"))["message"]
    for web in large, bypassed:
        assert await web.work() == web.pod_name
        assert (mark(await web.pod()), await web.calls()) == (None, [])


@side_by_side
async def test_the_previous_revision_stays_on_standby_and_a_rollback_starts_no_pod(tenant):
    def template(version):
        return {"spec": server(version=version)["spec"]["template"]["spec"]}

    web, activation = RolloutDriver(tenant), {"idleAfter": "1h", "standby": {"after": "2s", **HOOKS}}
    await web.create(template=template("v1"), autoscaling={"activation": activation, "observeWindowSeconds": 2})
    await web.serves({"web-1": 100})
    first, _ = await tenant.work()
    await web.edit(template=template("v2"))
    await web.serves({"web-2": 100})
    await tenant.state("Standby", "web-1")
    assert (await tenant.get("/cgi-bin/suspend"))[0] == 403

    async with web.load(clients=2, seconds=0) as results:
        await web.edit(template=template("v1"))
        await web.serves({"web-1": 100})
    assert results.keys() <= {"v1", "v2"}
    assert await tenant.work() == [first, "v1"]
    await tenant.state("Standby", "web-2")

    await web.edit(template=template("v3"))
    await web.serves({"web-3": 100})
    await web.has_pods({"web-1": 1, "web-3": 1})


async def test_another_pod_gets_the_freed_cpu_and_the_service_still_gets_back_to_full_size(tenant, rig):
    """Only a Deployment's controller can be told which pod to remove. The third target loses its autoscaler."""
    kube, (home, _) = tenant.kube, (node.name for node in rig.cluster.nodes)
    cores = parse_quantity((await kube.get(NODES.path(name=home)))["status"]["allocatable"]["cpu"])
    full, most = (f"{int(cores * share)}m" for share in (250, 800))
    at_home = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [home]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": at_home}]}
    spec = {"maxReplicas": 1, "metricsSources": [activator_source(target=100)]}
    bodies = [
        server(it, {"requests": {"cpu": full}}, affinity={"nodeAffinity": preferred}) for it in ("web", "db", "left")
    ]
    bodies[1]["kind"] = "StatefulSet"
    stateful = {"scaleTargetRef": {"kind": "StatefulSet", "name": "db"}}
    resters = await asyncio.gather(
        StandbyWorkload(tenant).create(bodies[0], spec=spec),
        StandbyWorkload(tenant, "db").create(bodies[1], resource=STATEFUL_SETS, spec=spec | stateful),
        StandbyWorkload(tenant, "left").create(bodies[2], spec=spec),
    )
    small = {(await it.until(lambda pod: requests(pod)["server"] == "10m"))["metadata"]["uid"] for it in resters}

    filler = {"containers": [idler("filler", most)], "nodeSelector": {"kubernetes.io/hostname": home}}
    await kube.create(
        PODS.path(tenant.namespace), {"metadata": {"name": "filler", "labels": {"app": "filler"}}, "spec": filler}
    )
    await ready_pods(kube, tenant.namespace, "filler", 1, timeout=60)

    def is_replaced(pods):
        return [(it["metadata"]["uid"] in small, is_ready(it)) for it in pods.values()] == [(False, True)]

    await tenant.delete(resters.pop().name)
    called = (it.while_called(tenant.pods_are(is_replaced, it.name, 90)) for it in resters)
    for pods in await asyncio.gather(*called, tenant.pods_are(is_replaced, "left", 90)):
        (pod,) = pods.values()
        assert (asked_for(pod), pod["spec"]["nodeName"] == home) == (full, False)
    assert await tenant.replicas("left") == 1
    assert "Deferred" in (await tenant.event("GrowthBlocked"))["message"]
    for it in resters:
        await tenant.until(lambda status: conditions(status)["AbleToStandBy"]["status"] == "True", it.name)

        async def has_risen_once(name=it.name):
            return await tenant.steps(name) == [(1, 2), (2, 1)]

        await eventually(has_risen_once)

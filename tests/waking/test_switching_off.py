"""A schedule that switches off a target with activation, and a neighbour whose pods its selector matches."""

import asyncio

from support.cluster import ready_pods
from support.side_by_side import side_by_side
from upswell.kube.resources import DEPLOYMENTS
from waking.sleeper import workload

AT_THE_GATE = """echo 'echo requests_in_flight $(pidof nc | wc -w)' >> cgi-bin/metrics"""
CLOSED = {"name": "closed", "startTime": "00:00", "endTime": "24:00", "maxReplicas": 0}
NOTICE = "switched off by the schedule closed (00:00 to 24:00 UTC)"
REFUSED = 503, f"this Service is {NOTICE}\n"


@side_by_side
async def test_a_running_request_ends_whole_and_new_ones_are_refused_until_the_schedule_ends(tenant):
    await tenant.sleeper()
    running = asyncio.create_task(tenant.work("gate"))
    await tenant.state("Awake")
    (pod,) = await tenant.settled()
    await tenant.at_work(1)

    await tenant.edit("web", schedules=[CLOSED])
    await tenant.until(lambda status: status["message"] == f"to be {NOTICE} once no request is running", "web")
    await tenant.until(lambda status: status["activation"]["message"].startswith(f"it is to be {NOTICE}"), "web")
    assert await tenant.get() == REFUSED
    assert await tenant.replicas("web") == 1
    assert (await tenant.open_gate_until(running))[0] == pod

    assert (await tenant.state("Asleep"))["message"] == f"{NOTICE}; requests are refused"
    assert [await tenant.get() for _ in range(3)] == [REFUSED] * 3
    await tenant.has_taken((0, 1), (1, 0))

    await tenant.edit("web", schedules=None)
    await tenant.until(lambda status: status["activation"]["message"].startswith("requests are held"), "web")
    await tenant.work()


@side_by_side
async def test_with_a_selector_a_schedule_overrides_min_replicas_and_the_idle_period(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload())
    await tenant.expose(selector=True)
    await tenant.activate(selector=True, idleAfter="1h", ignorePaths=["/health"], spec={"minReplicas": 1})
    await tenant.serves("v1")

    await tenant.edit("web", schedules=[CLOSED])
    await tenant.asleep()
    assert await tenant.get(**await tenant.via_activator(tenant.rig.cluster.nodes[0].name)) == REFUSED
    await tenant.edit("web", schedules=None)
    await tenant.has_taken((1, 0), (0, 1))


@side_by_side
async def test_a_request_that_went_straight_to_the_pod_ends_before_the_target_is_switched_off(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(start=f"eval {AT_THE_GATE}"))
    await tenant.expose(selector=True)
    await tenant.activate(selector=True, idleAfter="1h")
    await ready_pods(tenant.kube, tenant.namespace, "web", 1, timeout=60)
    (pod,) = (await tenant.pods()).values()
    running = asyncio.create_task(tenant.work("gate", address=pod["status"]["podIP"], port=8000))
    await tenant.at_work(1)

    await tenant.edit("web", schedules=[CLOSED])
    waiting = f"it is to be {NOTICE} once no request is running"
    await tenant.until(lambda status: status["activation"]["message"] == waiting, "web")
    assert (await tenant.open_gate_until(running))[0] == pod["metadata"]["name"]
    await tenant.state("Asleep")


@side_by_side
async def test_a_neighbours_pods_get_no_request_and_do_not_hinder_the_wake_up(tenant):
    neighbour = workload("web-batch", version="batch")
    labels = {"app": "web-batch", "shop": "yes"}
    neighbour["spec"]["template"]["metadata"]["labels"] = labels
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), neighbour)
    await ready_pods(tenant.kube, tenant.namespace, "web-batch", 1, timeout=60)
    ours = workload(replicas=0)
    ours["spec"]["selector"]["matchLabels"] = {"shop": "yes"}
    ours["spec"]["template"]["metadata"]["labels"]["shop"] = "yes"
    await tenant.sleeper(body=ours)

    assert [(await tenant.work())[1] for _ in range(10)] == ["v1"] * 10
    assert (await tenant.last_wake())["placement"] == "Local"
    await tenant.settled()

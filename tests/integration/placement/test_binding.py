"""Binding pending pods, on a real API server and through a spoiled connection."""

import asyncio
import itertools
import logging
import sys

import pytest

from support.cluster import eventually, fresh_namespace
from support.placement import api
from support.placement import objects as o
from support.relay import failure
from upswell.control.scheduler import controller
from upswell.kube.fence import Fence
from upswell.kube.resources import NODES, PODS, RESOURCE_CLAIMS, RESOURCE_SLICES, VOLUME_CLAIMS, VOLUMES
from upswell.sandbox.processes import Process

WHOLE_NODE = {"cpu": "4"}


def on_binding(rig, name, respond):
    """Spoil the first attempt to bind the pod."""
    attempts = itertools.count()

    async def intercept(request, forward):
        if request.path.endswith(f"/{name}/binding") and next(attempts) == 0:
            return await respond(forward)
        return None

    rig.relay.intercept = intercept


async def test_kopf_starts_placements(bare_api_server, rig, tmp_path):
    """The operator runs with its periodic resync, which takes the pods that kopf misses, put out of reach."""
    program = (
        "from upswell.control.scheduler import controller; controller._RESYNC_SECONDS = 3600;"
        "from upswell.cli.main import main; main()"
    )
    flags = "--kubeconfig", bare_api_server[0].kubeconfig, "--no-leader-election"
    await rig.node("n1")
    await rig.pod("found-at-the-start")
    operator = await Process.start(
        "operator", [sys.executable, "-c", program, "operator", *flags], log=tmp_path / "log"
    )
    try:
        await rig.bound("found-at-the-start")
        await rig.pod("gated", schedulingGates=[{"name": "example.com/wait"}])
        await rig.pod("later")
        assert await rig.bound("later") == "n1"
        await rig.kube.patch(PODS.path(rig.namespace, "gated"), {"spec": {"schedulingGates": None}})
        assert await rig.bound("gated") == "n1"
    finally:
        await operator.stop()


def hold_pod_watch(rig, *, kopfs):
    """Hold back kopf's watch on pods, or else the scheduler's own, and return the events "held" and "released"."""
    held, released = asyncio.Event(), asyncio.Event()

    async def intercept(request, _):
        if request.path.endswith("/pods") and "watch" in request.query and ("fieldSelector" in request.query) == kopfs:
            held.set()
            await released.wait()

    rig.relay.intercept = intercept
    return held, released


async def test_a_pod_that_kopf_sees_first_is_bound_without_waiting_for_a_resync(rig, monkeypatch):
    monkeypatch.setattr(controller, "_RESYNC_SECONDS", 3600)
    await rig.node("n1")
    _, released = hold_pod_watch(rig, kopfs=False)
    scheduler = await rig.start()
    await scheduler.cache.taken_over.wait()
    pod = await rig.pod("p")
    await eventually(lambda: not scheduler.is_new(pod))
    assert rig.cluster.pods.get("p", rig.namespace) is None
    released.set()
    assert await rig.bound("p") == "n1"


async def test_a_pod_that_kopf_misses_is_bound_by_the_resync(rig):
    await rig.node("n1")
    held, _ = hold_pod_watch(rig, kopfs=True)
    scheduler = await rig.start()
    await eventually(lambda: held.is_set() and scheduler.cache.taken_over.is_set())
    await rig.pod("p")
    assert await rig.bound("p") == "n1"


async def test_a_refused_pod_says_why_once_and_is_bound_when_the_cluster_changes(rig):
    await rig.node("n1", unschedulable=True)
    await rig.start()
    await rig.pod("p")
    condition = api.scheduled_condition(await rig.refused("p", "cordoned"))
    assert condition["reason"] == "Unschedulable"
    assert condition["message"] == "The pod does not fit: on n1, the node is cordoned."
    [event] = await api.events_about(rig.kube, rig.namespace, "p", "FailedScheduling")
    assert (event["type"], event["message"]) == ("Warning", condition["message"])

    await rig.kube.patch(NODES.path(name="n1"), {"spec": {"unschedulable": False}})
    assert await rig.bound("p") == "n1"
    assert len(rig.relay.times_of("PATCH", "/p/status")) == 1


async def test_a_pod_is_tried_again_when_it_gains_a_toleration_or_its_node_or_volume_appears(rig):
    await rig.node("tainted", taints=[{"key": "k", "effect": "NoSchedule"}])
    await rig.start()
    await rig.pod("intolerant", pin="tainted")
    await rig.pod("early", pin="late", volumes=o.mounts("data"))
    await rig.refused("intolerant", "k:NoSchedule is not tolerated")
    assert api.scheduled_condition(await rig.refused("early", "data does not exist"))["reason"] == "CannotTell"

    tolerations = [*(await rig.get("intolerant"))["spec"]["tolerations"], {"operator": "Exists"}]
    await rig.kube.patch(PODS.path(rig.namespace, "intolerant"), {"spec": {"tolerations": tolerations}})
    assert await rig.bound("intolerant") == "tainted"
    await api.create(rig.kube, VOLUMES, o.volume("data"))
    await api.create(rig.kube, VOLUME_CLAIMS, o.volume_claim("data", namespace=rig.namespace))
    await rig.refused("early", "the node does not exist")
    await rig.node("late")
    assert await rig.bound("early") == "late"


async def test_gated_pods_other_schedulers_pods_and_other_namespaces_are_left_alone(rig):
    await rig.node("n1")
    await rig.start(namespaces=(rig.namespace,))
    async with fresh_namespace(rig.kube) as elsewhere:
        await rig.pod("foreign", namespace=elsewhere)
        await rig.pod("foreign-resident", WHOLE_NODE, namespace=elsewhere, on="n1")
        await rig.pod("gated", schedulingGates=[{"name": "example.com/wait"}])
        await rig.pod("theirs", schedulerName="default-scheduler")
        await rig.pod("ours", WHOLE_NODE, pin="n1", priorityClassName="high")
        await rig.refused("ours", "too little cpu")
        assert [path for _, path in rig.relay.writes() if "/pods/" in path] == [
            PODS.path(rig.namespace, "ours", "status")
        ]

    await rig.kube.patch(PODS.path(rig.namespace, "gated"), {"spec": {"schedulingGates": None}})
    assert await rig.bound("gated") == "n1"


async def test_a_standby_writes_nothing_and_takes_pods_by_priority_when_it_leads(rig):
    await rig.node("n1")
    leadership = Fence()
    await rig.start(leadership=leadership)
    for term in range(2):
        await rig.pod(f"low-{term}", WHOLE_NODE, priorityClassName="low")
        await rig.pod(f"high-{term}", WHOLE_NODE, priorityClassName="high")
        await rig.seen(f"high-{term}")
        assert not any(f"-{term}/" in path for _, path in rig.relay.writes())

        leadership.open()
        assert await rig.bound(f"high-{term}") == "n1"
        await rig.refused(f"low-{term}", "too little cpu")
        leadership.close()
        await rig.remove(f"low-{term}")
        await rig.remove(f"high-{term}")


async def test_a_new_leader_counts_bindings_that_its_watch_has_not_shown(rig):
    await rig.node("n1")
    leadership = Fence()
    await rig.start(leadership=leadership)
    await rig.pod("second", WHOLE_NODE)
    await rig.seen("second")
    rig.relay.flowing.clear()
    await rig.pod("first", WHOLE_NODE, on="n1", schedulerName="upswell")
    leadership.open()
    await rig.refused("second", "too little cpu")


async def test_nothing_is_placed_before_the_first_list_is_complete(rig):
    await rig.node("n1")
    await rig.pod("p")

    async def refuse_volumes(request, _):
        return failure(503) if request.path.endswith("/persistentvolumes") else None

    rig.relay.intercept = refuse_volumes
    await rig.start(wait=False)
    await rig.seen("p")
    await eventually(lambda: len(rig.relay.times_of("GET", "/persistentvolumes")) >= 3)
    assert rig.relay.writes() == []
    rig.relay.intercept = None
    assert await rig.bound("p") == "n1"


@pytest.mark.parametrize("history_is_lost", [False, True])
async def test_a_node_made_again_smaller_while_the_watch_was_cut_is_seen_at_its_new_size(rig, caplog, history_is_lost):
    caplog.set_level(logging.INFO, "upswell.placement")
    old = await rig.node("n1", allocatable={"cpu": "16"})
    scheduler = await rig.start()

    async def outage(request, _):
        return failure(503) if request.path.endswith("/nodes") else None

    rig.relay.intercept = outage
    rig.relay.cut_watches()
    await eventually(lambda: not scheduler.cache.synced)
    await rig.kube.delete(NODES.path(name="n1"))
    new = await rig.node("n1", allocatable={"cpu": "2"})
    await rig.pod("large", {"cpu": "8"}, pin="n1")
    await rig.pod("small", {"cpu": "2"}, pin="n1")
    await rig.seen("small")

    async def compacted(request, _):
        if request.path.endswith("/nodes") and "watch" in request.query:
            rig.relay.intercept = None
            return failure(410)
        return None

    rig.relay.intercept = compacted if history_is_lost else None
    await rig.refused("large", "too little cpu")
    assert await rig.bound("small") == "n1"
    replaced = f"Node n1 was replaced: its UID was {old['metadata']['uid']} and is now {new['metadata']['uid']}"
    assert (replaced in caplog.messages) is history_is_lost


@pytest.mark.parametrize("status", [404, 409])
async def test_a_404_or_409_on_binding_frees_the_reservation_without_the_watch(rig, status):
    await rig.node("n1")
    await rig.node("n2")
    await rig.pod("first", WHOLE_NODE, pin="n1", priorityClassName="high")
    await rig.pod("second", WHOLE_NODE, pin="n1")
    answers = []

    async def lose_the_race(forward):
        rig.relay.flowing.clear()
        if status == 404:
            await rig.remove("first")
        else:
            binding = {"metadata": {"name": "first"}, "target": {"name": "n2"}}
            await rig.kube.create(PODS.path(rig.namespace, "first", "binding"), binding)
        answers.append(await forward())
        return answers[0]

    on_binding(rig, "first", lose_the_race)
    await rig.start()
    assert await rig.bound("second") == "n1"
    assert answers[0].status == status


async def test_a_429_is_retried_no_sooner_than_the_server_asks(rig):
    await rig.node("n1")

    async def throttle(_):
        return failure(429, Retry_After="2")

    on_binding(rig, "p", throttle)
    await rig.start()
    await rig.pod("p")
    assert await rig.bound("p") == "n1"
    first, second = rig.relay.times_of("POST", "/p/binding")
    assert second - first >= 1.99


async def test_a_binding_that_failed_in_doubt_is_made_again_once_its_reservation_expires(rig):
    await rig.node("n1")

    async def lose_the_request(_):
        return failure(500)

    on_binding(rig, "p", lose_the_request)
    await rig.start()
    await rig.pod("p")
    assert await rig.bound("p") == "n1"
    assert [verb for _, verb, path in rig.relay.calls if "/pods/p" in path] == ["POST", "GET", "POST"]


async def test_a_lost_answer_and_a_stalled_watch_do_not_give_the_room_away_twice(rig):
    await rig.node("n1")
    first = await rig.pod("first", WHOLE_NODE, priorityClassName="high")
    await rig.pod("second", WHOLE_NODE)

    async def lose_the_answer(forward):
        rig.relay.flowing.clear()
        await forward()
        return failure(504)

    on_binding(rig, "first", lose_the_answer)
    await rig.start()
    await eventually(lambda: rig.relay.times_of("GET", "/pods/first"))
    await eventually(lambda: rig.cluster.reservation(first["metadata"]["uid"]).pod.node == "n1")
    rig.relay.flowing.set()
    await eventually(lambda: rig.cluster.reservation(first["metadata"]["uid"]) is None)
    await rig.refused("second", "too little cpu")


async def test_a_forbidden_binding_is_reported_on_the_pod_and_tried_again(rig):
    await rig.node("n1")

    async def forbid(request, _):
        return failure(403) if request.path.endswith("/binding") else None

    rig.relay.intercept = forbid
    await rig.start()
    await rig.pod("p")
    await rig.refused("p", "The API server refused the binding: from the relay")
    rig.relay.intercept = None
    assert await rig.bound("p") == "n1"


async def test_claims_and_slices_come_from_the_api_server(rig):
    await asyncio.gather(rig.node("n1"), rig.node("n2"))
    claim = o.resource_claim("gpu", {"matchFields": [o.name_is("n2")]}, namespace=rig.namespace)
    await api.create(rig.kube, RESOURCE_CLAIMS, claim)
    await api.create(rig.kube, RESOURCE_SLICES, o.resource_slice("slice", "n2", {"name": "gpu"}))
    await rig.start()
    await rig.pod("p", resourceClaims=o.uses("gpu"))
    assert await rig.bound("p") == "n2"
    info = rig.cluster.node_info("n2")
    assert info.pods[0].claims[0].devices == info.slices[0].devices != ()

"""The pools' controller on the real caches, which are fed by hand. The test's clock says when each division is."""

import time
from types import SimpleNamespace

import pytest

from support import specs
from support.placement import models, objects
from support.placement.objects import GPU
from upswell.cache import targets
from upswell.cache.caches import Caches
from upswell.cache.pools import Demand
from upswell.control.interfaces import SleepView
from upswell.control.pools import templates
from upswell.control.pools.controller import PoolController
from upswell.control.sharding.ownership import Ownership
from upswell.control.sharding.shards import Shards
from upswell.kube.errors import ApiError, Unreachable
from upswell.kube.fence import Fence
from upswell.kube.informer import Identity
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, PODS, REPLICA_SETS, STATEFUL_SETS

CREATED = "2020-01-01T00:00:00Z"
WAITING = SleepView(wants_pod=True, can_hold=True, held_since=0.0)


class Watches:
    def __init__(self):
        self.handlers, self.states = {}, {}

    def subscribe(self, resource, on_update, on_delete, **_):
        self.handlers.setdefault(resource, []).append((on_update, on_delete))
        return self.states.setdefault(resource, SimpleNamespace(synced=True, watches=()))

    def put(self, resource, body):
        for on_update, _ in self.handlers[resource]:
            on_update(body)


class World:
    def __init__(self, gpus, node=None, **spec):
        self.watches, self.objects, self.views, self.events = Watches(), {}, {}, []
        self.autoscalers, self.targets, self.now, self.error = {}, {}, time.monotonic(), None
        self.demands, self.unreadable = {}, set()
        self.caches = Caches(self, self.watches, (), None, aibrix=False, pools=True)
        self.cluster = models.model(nodes=[objects.node("n1", allocatable={GPU: str(gpus)}, **(node or {}))])
        events = SimpleNamespace(record=lambda subject, reason, _: self.events.append((subject.name, reason)))
        self.controller = PoolController(
            client=self,
            caches=self.caches,
            placer=SimpleNamespace(cluster=self.cluster, synced=True),
            recorder=SimpleNamespace(events=events, log=lambda *_: None),
            installations=SimpleNamespace(acts_in=lambda _: True),
            ownership=Ownership(Shards(1, {0: Fence(is_open=True)}), self.caches, None, lambda _: True),
            watched=(),
            view_sleep=lambda autoscaler: self.views.get(autoscaler.identity.name, SleepView()),
        )
        self.generation = 0
        self.edit_pool(**spec)

    def edit_pool(self, **spec):
        self.generation += 1
        metadata = {"name": "gpus", "uid": "gpus", "generation": self.generation, "creationTimestamp": CREATED}
        self.watches.put(
            CAPACITY_POOLS, {"metadata": metadata, "spec": {"resource": GPU, "namespaces": ["default"], **spec}}
        )
        self.controller._ownership.follow_objects()

    async def get(self, path, **_):
        if path not in self.objects:
            raise ApiError(404, "", "")
        if path in self.unreadable:
            raise ApiError(500, "", "")
        if self.error and not path.endswith("/scale"):
            raise self.error
        return self.objects[path]

    def autoscale(self, name, kind="Deployment", generation=1, **fields):
        target = {"apiVersion": "apps/v1", "kind": kind, "name": name}
        body = specs.autoscaler(name=name, **{"scaleTargetRef": target, **fields})
        body["metadata"] |= {
            "namespace": "default",
            "uid": name,
            "generation": generation,
            "creationTimestamp": CREATED,
        }
        self.watches.put(AUTOSCALERS, body)
        self.autoscalers[name] = self.caches.autoscalers.observe(AUTOSCALERS, body)

    def deploy(self, name, replicas, kind="Deployment", lags=False, **pod_spec):
        resource = DEPLOYMENTS if kind == "Deployment" else STATEFUL_SETS
        generation = self.targets[name] = self.targets.get(name, 0) + 1
        metadata = {"namespace": "default", "name": name, "uid": name, "generation": generation}
        spec = {"template": objects.pod(name, {GPU: "1"}, labels={"app": name}, **pod_spec)}
        spec |= {"podManagementPolicy": "OrderedReady"} if kind == "StatefulSet" else {}
        status = {"observedGeneration": generation - lags}
        self.objects[resource.path("default", name)] = {"metadata": metadata, "spec": spec, "status": status}
        scale = {"metadata": metadata, "spec": {"replicas": replicas}, "status": {"selector": f"app={name}"}}
        self.objects[resource.path("default", name, "scale")] = scale
        self.watches.put(resource, {"metadata": metadata})

    def member(self, name, pods, wanted=None, replicas=None, view=None, kind="Deployment", **pod_spec):
        """Without `wanted`, its autoscaler has yet to decide."""
        replicas = pods if replicas is None else replicas
        self.autoscale(name, kind)
        self.deploy(name, replicas, kind, **pod_spec)
        self.views[name] = view or SleepView(can_hold=True)
        for number in range(pods):
            self.start(name, number)
        if wanted is not None:
            self.demands[name] = Demand(wanted, wanted, 0, replicas, chooses_pods=True)

    def start(self, name, number, ready="True", on="n1"):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}], "podIP": "192.0.2.1"}
        body = objects.pod(f"{name}-{number}", {GPU: "1"}, labels={"app": name}, on=on, status=status)
        body["metadata"] |= {"uid": f"{name}-{number}", "creationTimestamp": CREATED}
        self.watches.put(PODS, body)
        self.cluster.pods.put(body)

    def end(self, pod):
        self.caches.pods.delete(Identity("default", pod, pod), now=self.now)
        self.cluster.pods.remove(("default", pod), pod)

    async def divide(self, after=1):
        """The pods that each may have now, or "any" if the pool does not limit it."""
        self.now += after
        if not self.controller.divisions:
            self.controller._divide_all(self.now)
        known = list(self.controller._targets.values())
        for target in known:
            await target.refresh()
        await self.controller._templates.refresh(known)
        for name, demand in self.demands.items():
            if self.grant(name):
                self.caches.pools.note_demand(self.autoscalers[name], demand)
        self.controller._divide_all(self.now)
        return {name: grant.pods if (grant := self.grant(name)) else "any" for name in self.autoscalers}

    async def divide_having_read_only(self, name):
        controller = self.controller
        controller._divide_all(self.now)
        await controller._templates.refresh([controller._targets[self.autoscalers[name]]])
        controller._divide_all(self.now)
        return self.grant(name).pods

    def change_owner(self):
        ownership = self.controller._ownership
        for pool in self.caches.pools:
            pool.stored_status = pool.status
        fence = ownership.shards.held.pop(0)
        ownership.changed()
        ownership.shards.held[0] = fence
        ownership.changed()

    def grant(self, name):
        return self.caches.pools.grant_of(self.autoscalers[name])

    @property
    def reason(self):
        return next(iter(self.caches.pools)).status["conditions"][0]["reason"]


IDLE = SleepView(idle_for=100, can_hold=True)


@pytest.mark.parametrize("watch", [PODS, CAPACITY_POOLS], ids=["pods", "pools"])
@pytest.mark.parametrize(("spec", "at_last"), [({}, "any"), ({"limit": 1}, None)])
async def test_a_stale_view_calls_a_yield_off_and_takes_nothing(watch, spec, at_last):
    world = World(1, **spec)
    world.member("a", 1, wanted=1, view=IDLE)
    world.member("b", 0, wanted=0, view=WAITING)
    assert await world.divide() == {"a": 0, "b": 0}
    world.watches.states[watch].synced = False
    assert await world.divide() == {"a": None, "b": None}
    assert not world.grant("a").leaving
    assert await world.divide(after=31) == {"a": at_last, "b": at_last}
    assert (world.reason, world.events) == ("StaleView", [])


async def test_the_pending_pods_of_a_member_that_has_yet_to_decide_take_nothing_and_are_no_floor():
    world = World(3)
    world.member("a", 2, wanted=2)
    world.member("b", 1, replicas=3)
    assert (await world.divide(), world.reason) == ({"a": 2, "b": None}, "Sharing")
    world.deploy("b", 5)
    assert (await world.divide(), world.reason) == ({"a": 2, "b": None}, "Sharing")


async def test_a_member_that_was_paused_waits_for_the_pool_and_its_old_demand_is_forgotten():
    world = World(2)
    world.member("a", 2, wanted=1)
    world.member("b", 0, wanted=0)
    await world.divide()
    world.demands.pop("a")
    world.autoscale("a", generation=2, paused=True)
    assert (await world.divide())["a"] == "any"
    world.autoscale("a", generation=3)
    assert world.grant("a").pods is None
    world.views["b"] = WAITING
    await world.divide()
    assert await world.divide() == {"a": 2, "b": 0}


async def test_a_target_that_is_missing_or_cannot_be_read_yet_does_not_grow_unasked():
    world = World(1)
    world.autoscale("a")
    assert await world.divide() == {"a": None}
    world.deploy("a", 0)
    world.error = ApiError(503, "", "")
    assert await world.divide() == {"a": None}
    world.error = None
    assert await world.divide() == {"a": 0}


@pytest.mark.parametrize(
    ("error", "at_last"),
    [
        (ApiError(429, "", ""), None),
        (ApiError(500, "", ""), None),
        (Unreachable(), None),
        (ApiError(403, "", ""), "any"),
    ],
)
async def test_only_a_lasting_refusal_of_its_template_lets_a_target_scale_by_itself(error, at_last, monkeypatch):
    world = World(4, limit=2)
    monkeypatch.setattr(templates, "time", SimpleNamespace(monotonic=lambda: world.now))
    world.member("a", 2, wanted=4)
    world.error = error
    assert await world.divide() == {"a": None}
    assert await world.divide(after=60) == {"a": at_last}
    world.error = None
    await world.divide(after=60)
    assert await world.divide() == {"a": 2}


@pytest.mark.parametrize("before", ["no division", "another owner", "a fault", "other namespaces", "a stale view"])
async def test_nothing_is_granted_until_every_member_has_been_read(before):
    world = World(4, limit=2, namespaces=["other" if before == "other namespaces" else "default"])
    world.member("a", 2, wanted=2)
    world.member("b", 0, wanted=0, view=WAITING)
    if before != "no division":
        await world.divide()
    if before in ("another owner", "a stale view"):
        world.change_owner()
    if before == "a stale view":
        world.watches.states[PODS].synced, world.error = False, Unreachable()
        await world.divide()
        await world.divide(after=31)
        world.watches.states[PODS].synced, world.error = True, None
    if before == "a fault":
        world.edit_pool(limit=-1)
        await world.divide()
        await world.divide()
    if before in ("a fault", "other namespaces"):
        world.edit_pool(limit=2)
    assert await world.divide_having_read_only("b") is None
    assert (await world.divide())["b"] == 0


async def test_a_new_owner_waits_for_a_members_controller_to_catch_up():
    world = World(20, limit=3)
    world.member("a", 2, wanted=2)
    world.member("b", 0, wanted=0)
    await world.divide()
    world.change_owner()
    world.deploy("a", 2, lags=True)  # It may have been 3 a moment ago.
    world.views["b"] = WAITING
    assert (await world.divide())["b"] is None
    world.deploy("a", 2)
    assert (await world.divide())["b"] == 1


async def test_a_member_that_is_known_only_by_its_pods_stays_one_at_zero_under_a_new_owner(monkeypatch):
    monkeypatch.setitem(targets._WATCHED, ("apps/v1", "ReplicaSet"), REPLICA_SETS)
    world = World(4, limit=2)
    world.member("a", 1, wanted=1)
    world.autoscale("other", "ReplicaSet")
    scale = {"metadata": {"uid": "other"}, "spec": {"replicas": 1}, "status": {"selector": "app=other"}}
    world.objects[REPLICA_SETS.path("default", "other", "scale")] = scale
    world.objects[PODS.path("default", "other-0")] = objects.pod("other-0", {GPU: "1"}, on="n1")
    world.start("other", 0)
    assert await world.divide() == {"a": 1, "other": 1}

    world.change_owner()
    world.end("other-0")
    scale["spec"]["replicas"], world.demands["other"] = 0, Demand(3, 3, 0, 0, chooses_pods=True)
    await world.divide()
    assert await world.divide() == {"a": 1, "other": 1}


@pytest.mark.parametrize(("members", "at_first"), [([{"name": "default/a"}], None), ([], 1)])
async def test_a_target_that_cannot_be_read_holds_up_a_new_owner_only_if_it_was_a_member(members, at_first):
    world = World(4, limit=2)
    next(iter(world.caches.pools)).stored_status = {"members": members}
    world.member("a", 2, wanted=2)
    world.member("b", 0, wanted=0, view=WAITING)
    world.unreadable = {DEPLOYMENTS.path("default", "a")}
    assert await world.divide() == {"a": None, "b": at_first}
    assert await world.divide(after=31) == {"a": None, "b": 1}


async def test_an_autoscaler_that_our_own_watch_has_yet_to_show_does_not_grow_unasked():
    world = World(4, limit=2)
    world.member("a", 2, wanted=4)
    world.caches.autoscalers._listed.clear()
    assert await world.divide() == {"a": None}


async def test_a_taint_that_admission_tolerates_does_not_keep_a_member_from_its_pod():
    world = World(1, node={"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]})
    world.member("a", 0, wanted=0, view=WAITING)
    assert await world.divide() == {"a": 1}


async def test_a_workload_whose_affinity_rules_out_the_nodes_is_no_member():
    world = World(1, node={"labels": {"gpu": "a100"}}, nodeSelector={"gpu": "a100"})
    for name in "a100", "h100":
        affinity = objects.node_affinity(objects.term(objects.expression("gpu", "In", name)))
        world.member(name, 0, wanted=1, affinity=affinity)
    assert await world.divide() == {"a100": 1, "h100": "any"}


async def test_nodes_that_have_lost_the_resource_are_no_nodes():
    world = World(0)
    world.member("a", 0, wanted=1)
    assert (await world.divide(), world.reason) == ({"a": "any"}, "NoNodes")


@pytest.mark.parametrize("replicas", [1, 0], ids=["a quota refuses its pod", "its count cannot be written"])
async def test_no_more_room_is_made_for_a_member_that_did_not_use_the_last(replicas):
    world = World(1)
    world.member("a", 0, wanted=0)
    world.member("b", 0, wanted=replicas, replicas=replicas, view=WAITING)
    assert await world.divide() == {"a": 0, "b": 1}
    await world.divide(after=31)
    world.views["a"] = WAITING
    assert (await world.divide())["a"] == 1
    world.member("a", 1, wanted=1, view=IDLE)
    world.member("b", 0, wanted=0, view=WAITING)
    assert await world.divide(after=100) == {"a": 1, "b": 0}
    world.member("a", 0, wanted=0)
    world.end("a-0")
    assert await world.divide() == {"a": 0, "b": 1}, "it may still try for free room"


async def test_a_pod_that_is_stuck_counts_towards_a_limit_until_its_count_has_been_lowered():
    world = World(20, limit=1)
    world.member("a", 0, wanted=0)
    world.member("b", 0, wanted=1, replicas=1, view=WAITING)
    await world.divide()
    await world.divide(after=31)
    assert await world.divide() == {"a": 0, "b": 1}
    world.views["a"] = WAITING
    assert await world.divide() == {"a": 0, "b": 0}
    world.member("b", 0, wanted=0, view=WAITING)
    await world.divide(after=3)
    assert await world.divide(after=3) == {"a": 1, "b": 0}


async def test_two_members_that_are_stuck_do_not_wait_for_the_same_part_of_a_limit():
    world = World(20, limit=1)
    for name in "ab":
        world.member(name, 0, wanted=0, view=WAITING, priorityClassName="missing")
    await world.divide()
    assert sum((await world.divide()).values()) == 1


async def test_a_member_keeps_its_room_while_its_controller_is_behind():
    world = World(1)
    world.member("a", 0, wanted=0)
    world.member("b", 0, wanted=1, replicas=1, view=WAITING, lags=True)
    await world.divide()
    await world.divide(after=31)
    world.views["a"] = WAITING
    assert await world.divide() == {"a": 0, "b": 1}


async def test_nothing_is_taken_for_a_pod_whose_priority_class_is_missing():
    world = World(1)
    world.member("a", 1, wanted=1, view=IDLE)
    world.member("b", 0, wanted=0, view=WAITING, priorityClassName="mistyped")
    assert await world.divide() == {"a": 1, "b": 0}


@pytest.mark.parametrize(("replicas", "after"), [(1, 11), (2, 121)], ids=["rolling update", "endless drain"])
async def test_a_taker_does_not_wait_for_good_on_a_pod_that_is_unwanted_but_stays(replicas, after):
    world = World(3)
    world.member("a", 2, wanted=1, replicas=replicas)
    world.member("b", 1, wanted=1, view=IDLE)
    world.member("c", 0, wanted=0, view=WAITING)
    assert (await world.divide())["b"] == 1
    assert await world.divide(after) == {"a": replicas, "b": 0, "c": 0}


async def test_a_rolling_update_beyond_the_limit_costs_nobody_a_pod():
    world = World(3, limit=2)
    world.member("a", 2, wanted=1, replicas=1)
    world.member("b", 1, wanted=1, view=IDLE)
    await world.divide()
    assert await world.divide(after=11) == {"a": 1, "b": 1}


async def test_room_is_made_for_one_pod_of_a_stateful_set_at_a_time():
    world = World(3)
    world.member("a", 2, wanted=2, view=IDLE)
    world.member("b", 0, wanted=3, replicas=1, kind="StatefulSet")
    world.start("b", 0, ready="False")
    assert await world.divide() == {"a": 2, "b": 1}
    world.start("b", 0)
    assert await world.divide() == {"a": 1, "b": 1}


async def test_a_yield_is_reported_when_another_pod_goes_than_the_one_that_was_named():
    world = World(2)
    world.member("a", 2, wanted=2)
    world.member("b", 0, wanted=0, view=WAITING)
    await world.divide()
    (other,) = {"a-0", "a-1"} - world.grant("a").leaving
    world.deploy("a", 1)
    world.end(other)
    assert await world.divide() == {"a": 1, "b": 1}
    assert world.events == [("a", "Yielded"), ("b", "RoomMade")]


async def test_a_yield_that_is_called_off_during_a_rolling_update_is_not_reported():
    world = World(2)
    world.member("a", 2, wanted=2, replicas=1)
    world.member("b", 0, wanted=0, view=WAITING)
    await world.divide()
    assert world.grant("a").leaving
    world.views["b"] = SleepView()
    await world.divide()
    assert not world.events


@pytest.mark.parametrize(("ready", "keeps"), [("True", 1), ("False", 2)])
async def test_a_last_pod_in_the_pool_goes_only_if_one_on_another_node_can_serve(ready, keeps):
    world = World(1)
    world.member("a", 1, wanted=2, replicas=2, view=SleepView())
    world.start("a", 1, ready, on="other")
    world.member("b", 0, wanted=0, view=WAITING)
    assert (await world.divide())["a"] == keeps


async def test_a_yield_stands_once_the_lower_count_has_been_written():
    world = World(3)
    world.member("a", 2, wanted=2)
    world.member("b", 1, wanted=2)
    world.demands["a"] = world.demands["a"]._replace(needed=1)
    assert await world.divide() == {"a": 1, "b": 1}
    world.deploy("a", 1)
    world.demands["a"] = world.demands["a"]._replace(needed=2)
    assert await world.divide(after=0.1) == {"a": 1, "b": 1}
    assert (world.grant("a").granted, world.grant("b").granted) == (1, 2)
    assert world.events == [("a", "Yielded"), ("b", "RoomMade")]


async def test_the_room_of_a_lowered_count_stays_taken_until_its_controller_has_caught_up():
    world = World(20, limit=3)
    world.member("a", 2, wanted=3)
    world.member("b", 0, wanted=0)
    assert await world.divide() == {"a": 3, "b": 0}
    world.deploy("a", 3, lags=True)
    await world.divide()
    world.deploy("a", 2, lags=True)
    world.demands["a"], world.views["b"] = Demand(2, 2, 0, 2, chooses_pods=True), WAITING
    for _ in range(5):
        assert await world.divide(after=10) == {"a": 2, "b": 0}
    world.deploy("a", 2)
    assert await world.divide(after=3) == {"a": 2, "b": 1}

"""Who should hold each shard, and which shard each object is in."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from support import specs
from upswell.activation.ports import PortAllocator
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import SET_LABEL
from upswell.cache.caches import Caches
from upswell.control.sharding.keys import first_of_linked, hashed
from upswell.control.sharding.leases import Leases
from upswell.control.sharding.membership import Member, Membership
from upswell.control.sharding.ownership import Ownership
from upswell.control.sharding.shards import Shards, distribute
from upswell.kube.fence import Fence
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, REVISION_SETS, SERVICES

COUNT = 64


@pytest.mark.parametrize("seed", range(20))
def test_shares_stay_even_and_only_the_part_of_who_comes_or_goes_moves(seed):
    dice, members = random.Random(seed), ["first"]
    holders = distribute([None] * dice.choice([7, 64, 256]), members)
    for _ in range(40):
        changed = dice.choice(members) if len(members) > 1 and dice.random() < 0.4 else f"{dice.random()}"
        members = list({*members} ^ {changed})
        before, holders = holders, distribute(holders, members)
        shares = [Counter(holders)[member] for member in members]
        assert (max(shares) - min(shares) <= 1, sum(shares)) == (True, len(holders))
        assert all(changed in pair for pair in zip(before, holders, strict=True) if pair[0] != pair[1])
        half_done = [new if dice.random() < 0.5 else old for old, new in zip(before, holders, strict=True)]
        assert Counter(distribute(half_done, members)) == Counter(holders)


def test_names_that_differ_by_a_number_spread_evenly():
    sizes = Counter(hashed(f"default/model-{number}", COUNT) for number in range(6400))
    assert 65 < min(sizes.values()) <= max(sizes.values()) < 135


def test_pools_that_share_a_namespace_go_with_the_oldest():
    pools = [("a", ["red"]), ("b", ["blue"]), ("c", ["green"]), ("d", ["blue", "red", "grey"])]
    assert first_of_linked(pools) == {"red": "a", "blue": "a", "grey": "a", "green": "c"}


class Replica:
    """Real caches, fed by hand. `leases` has what each replica has announced."""

    def __init__(self, name, leases, shards):
        self.name, self._leases, self._handlers = name, leases, {}
        self.caches = Caches(None, self, (), None, aibrix=False, pools=True)
        held = Shards(COUNT, {number: Fence(is_open=True) for number in shards})
        self.ownership, leases[name] = Ownership(held, self.caches, self, lambda _: True), {}

    def subscribe(self, resource, on_update, *_, **__):
        self._handlers.setdefault(resource, []).append(on_update)
        return SimpleNamespace(synced=True, watches=())

    def members(self):
        return [Member(*it) for it in self._leases.items()]

    def announce(self, key, text):
        self._leases[self.name] = {key: text} if text else {}

    def see(self, resource, name, spec, labels=None):
        metadata = {"namespace": "default", "name": name, "uid": name, "generation": 1, "labels": labels}
        body = {"metadata": metadata | {"creationTimestamp": "2020-01-01T00:00:00Z"}, "spec": spec}
        for on_update in self._handlers[resource]:
            on_update(body)
        if resource == AUTOSCALERS:
            self.caches.autoscalers.observe(resource, specs.autoscaler() | body)
        self.ownership.follow_objects()

    def autoscale(self, name, target=None, labels=None):
        self.see(AUTOSCALERS, name, specs.autoscaler(name=target or name)["spec"], labels)

    def owns(self, name):
        self.ownership.follow_members()
        return self.ownership.of_autoscaler(self.caches.autoscalers.named("default", name)) is not None


def shard(name):
    return hashed(f"default/{name}", COUNT)


def test_rivals_on_a_target_and_the_revisions_of_a_set_share_a_shard():
    replica = Replica("a", {}, [shard("chat")])
    replica.autoscale("other", target="chat")
    replica.autoscale("chat-1", labels={SET_LABEL: "chat"})
    replica.autoscale("rival", target="chat-1")
    replica.autoscale("chat-2")
    assert [replica.owns(it) for it in ("other", "chat-1", "rival", "chat-2")] == [True, True, True, False]


@pytest.mark.parametrize("labels", [None, {SET_LABEL: "chat"}])
def test_a_revision_and_its_route_stay_in_the_sets_shard_when_its_autoscaler_turns_invalid(labels):
    replica, spec = Replica("a", {}, [shard("chat")]), specs.autoscaler(name="blue-server")["spec"]
    replica.see(REVISION_SETS, "chat", {"traffic": [{"revision": "blue", "percent": 100}]})
    replica.see(AUTOSCALERS, "blue", spec | {"maxReplica": 3}, labels)
    blue = replica.caches.autoscalers.named("default", "blue")
    assert (blue.parsed.spec, blue.target.name) == (None, "blue-server")
    assert replica.owns("blue")
    assert replica.ownership.of_target("default", blue.target)


MOVES = {
    "a RevisionSet": (REVISION_SETS, {"traffic": [{"revision": "blue", "percent": 100}]}, shard("chat")),
    "a pool": (CAPACITY_POOLS, {"resource": "example.com/gpu", "namespaces": ["default"]}, hashed("chat", COUNT)),
}


@pytest.mark.parametrize("first_to_see", [0, 1])
@pytest.mark.parametrize(("resource", "spec", "destination"), MOVES.values(), ids=MOVES)
def test_a_target_that_moves_never_has_two_owners(resource, spec, destination, first_to_see):
    leases = {}
    replicas = Replica("old", leases, [shard("blue")]), Replica("new", leases, [destination])
    for replica in replicas:
        replica.autoscale("blue")
    assert [it.owns("blue") for it in replicas] == [True, False]
    replicas[first_to_see].see(resource, "chat", spec)
    assert [it.owns("blue") for it in replicas] == [False, False]
    replicas[1 - first_to_see].see(resource, "chat", spec)
    assert [it.owns("blue") for it in replicas] == [False, True]


@pytest.mark.parametrize(("resource", "spec", "_"), MOVES.values(), ids=MOVES)
def test_a_single_replica_keeps_a_target_through_its_move(resource, spec, _):
    replica = Replica("only", {}, range(COUNT))
    replica.announce = lambda *_: None  # Its Lease has yet to show the move.
    replica.autoscale("blue")
    replica.see(resource, "chat", spec)
    assert replica.owns("blue")


def test_a_revision_whose_set_is_gone_never_has_two_owners_when_its_label_is_removed():
    leases = {}
    replicas = Replica("old", leases, [shard("chat")]), Replica("new", leases, [shard("chat-1")])
    for replica in replicas:
        replica.autoscale("chat-1", labels={SET_LABEL: "chat"})
    replicas[1].autoscale("chat-1")
    assert [it.owns("chat-1") for it in replicas] == [True, False]
    replicas[0].autoscale("chat-1")
    assert [it.owns("chat-1") for it in replicas] == [False, True]


def test_no_tenant_can_make_a_replicas_lease_too_large_to_renew():
    leases = {}
    replica = Replica("a", leases, range(COUNT))
    for number in range(100):
        replica.autoscale(f"{'long' * 10}-{number}", labels={SET_LABEL: f"set-{number}"})
    assert [len(text) < 20 for text in leases["a"].values()] == [True]


def test_a_replica_gives_out_only_its_own_ports_and_at_most_half_of_them_to_one_namespace():
    allocator = PortAllocator(is_ours=lambda port: port % 100 == 7)
    ports = allocator.vacant(50, namespace="greedy", now=0)
    allocator.hold("holder", ports, namespace="greedy", now=0)
    assert {port % 100 for port in ports} == {7}
    assert allocator.vacant(1, namespace="greedy", now=0) is None
    assert len(allocator.vacant(50, namespace="other", now=0)) == 50


def test_one_identity_on_two_leases_is_one_member():
    leases = Leases(None, "default", "upswell")
    for number, holder in enumerate("aba"):
        metadata = {"name": f"upswell-replica-{number}", "resourceVersion": str(number + 1)}
        leases._changed({"metadata": metadata, "spec": {"holderIdentity": holder}})
    assert [it.identity for it in Membership(leases, COUNT, ()).members()] == ["a", "b"]


def test_a_service_stays_in_its_revision_sets_shard_after_the_set_is_deleted():
    sets = Replica("a", {}, []).caches.revision_sets
    owner = {"apiVersion": API_VERSION, "kind": "RevisionSet", "name": "chat", "uid": "gone", "controller": True}
    metadata = {"namespace": "default", "name": "chat-next", "uid": "service", "ownerReferences": [owner]}
    sets.note_child(SERVICES, {"metadata": metadata, "spec": {}})
    assert sets.controller_of(SERVICES, "default", "chat-next") == "chat"

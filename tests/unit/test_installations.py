"""Which of two installations acts, on a clock of the test's own."""

import asyncio
import contextlib
import copy
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from upswell.control import installations
from upswell.control.installations import Installations, announce_leaving, signer
from upswell.control.sharding.membership import WATCHED_NAMESPACES
from upswell.kube.errors import ApiError, Unreachable
from upswell.kube.informer import Identity
from upswell.runtime.events import Subject

STATUS = {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2030-01-01T00:00:00Z"}]}
FORBIDDEN = ApiError(403, "Forbidden", "no")


class World:
    """The installation ops/blue, and the Leases that it can read."""

    def __init__(self):
        self.now, self.leases, self.events, self.reads = 0.0, {}, [], []
        self.blue = self.installation("blue")
        self.add_lease("blue", year=2020)

    def installation(self, name, *, elected=True):
        return Installations(self, self, SimpleNamespace(lease_name=name, leader_election=elected), "ops")

    def add_lease(self, name, *, year, watched="*", holder="pod"):
        metadata = {"creationTimestamp": str(year), "uid": name, "annotations": {WATCHED_NAMESPACES: watched}}
        self.leases[name] = {"metadata": metadata, "spec": {"holderIdentity": holder}}

    async def get(self, path, **_):
        self.reads.append(name := path.rpartition("/")[2])
        found = self.leases.get(name, FORBIDDEN)
        if isinstance(found, Exception):
            raise found
        return copy.deepcopy(found)

    async def replace(self, path, body):
        self.leases[path.rpartition("/")[2]] = body

    def record(self, subject, reason, message, **_):
        self.events.append((subject.namespace, reason, message))

    def sees(self, name, namespace="chat"):
        identity, status = Identity(namespace, "it", "1"), self.installation(name).sign(STATUS)
        self.blue.observe(SimpleNamespace(identity=identity, subject=Subject("", "", *identity), stored_status=status))

    async def acts_after(self, seconds, *, renewing=()):
        """Whether blue acts in the namespace chat, after one more look."""
        self.now += seconds
        for name in renewing:
            self.leases[name] = self.leases[name] | {"spec": self.leases[name]["spec"] | {"renewTime": self.now}}
        running = asyncio.create_task(self.blue.run())
        for _ in range(10):
            await asyncio.sleep(0)
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        return self.blue.acts_in("chat")


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(installations, "time", SimpleNamespace(monotonic=lambda: world.now, time=lambda: world.now))
    return world


@pytest.fixture
async def yielding(world):
    world.add_lease("red", year=2010)
    world.sees("red")
    assert not await world.acts_after(0)
    return world


async def test_an_installation_that_is_alone_reads_only_its_own_lease_and_signs_alike_each_time(world):
    world.sees("blue")
    signed = world.blue.sign(STATUS)

    assert await world.acts_after(0)
    assert world.reads == ["blue"]
    assert signer(signed) == "ops/blue"
    assert world.blue.sign(signed) == signed


async def test_the_younger_leaves_just_that_namespace_and_says_so_once_for_each_leader(yielding):
    assert not await yielding.acts_after(1000, renewing=["red"])
    assert yielding.blue.acts_in("search")
    assert REGISTRY.get_sample_value("upswell_yielded_namespaces") == 1
    ((namespace, reason, message),) = yielding.events
    assert (namespace, reason) == ("chat", "OtherInstallation")
    assert "ops/blue leaves the namespace chat to the older installation ops/red" in message

    yielding.add_lease("blue", year=2020, holder="another pod")
    await yielding.acts_after(2)
    assert len(yielding.events) == 2


@pytest.mark.parametrize(
    "lease",
    [{"year": 2030}, {"year": 2010, "watched": "chats,search"}, {"year": 2010, "holder": ""}, None],
    ids=["younger", "narrowed", "stopped", "uninstalled"],
)
async def test_any_other_signature_holds_us_up_only_until_the_answer(world, lease):
    if lease:
        world.add_lease("red", **lease)
    world.sees("red")
    assert not world.blue.acts_in("chat")

    assert await world.acts_after(0)
    world.sees("red")
    assert world.blue.acts_in("chat")
    assert world.events == []


@pytest.mark.parametrize("fate", ["dies", "is uninstalled", "hands over"])
async def test_we_take_over_only_when_its_own_standby_would_have(yielding, fate):
    if fate == "is uninstalled":
        del yielding.leases["red"]
    elif fate == "hands over":
        yielding.add_lease("red", year=2010, holder="")

    assert not await yielding.acts_after(20)
    assert await yielding.acts_after(11)
    assert REGISTRY.get_sample_value("upswell_yielded_namespaces") == 0

    yielding.add_lease("red", year=2010, holder="back again")
    yielding.sees("red")
    assert not await yielding.acts_after(2)


async def test_we_take_over_at_once_from_one_that_is_narrowed(yielding):
    yielding.add_lease("red", year=2010, watched="search")

    assert await yielding.acts_after(2)


async def test_an_outage_of_the_api_server_changes_nothing(yielding):
    before = yielding.leases
    yielding.leases = dict.fromkeys(before, Unreachable("down"))
    yielding.sees("red", "search")
    assert not await yielding.acts_after(600)
    assert not yielding.blue.acts_in("search")

    yielding.leases = before
    assert not await yielding.acts_after(2)


async def test_an_operator_without_a_lease_signs_nothing_and_is_the_youngest(world):
    world.blue = world.installation("blue", elected=False)
    world.sees("blue")

    assert not await world.acts_after(0)
    assert world.blue.sign(STATUS) == STATUS


async def test_forged_signatures_cost_a_few_reads_and_are_forgotten(world):
    for name in "../secrets", "a/b", "", *(f"made-up-{number}" for number in range(100)):
        world.sees(name)

    assert world.blue.acts_in("search")
    assert await world.acts_after(0)
    assert sorted(world.reads) == ["blue", *(f"made-up-{number}" for number in range(4))]

    await world.acts_after(31)
    world.reads.clear()
    await world.acts_after(2)
    assert world.reads == ["blue"]


async def test_a_sweeps_notice_binds_the_operators_that_were_running_until_it_is_replaced_or_too_old(world):
    async def announce(**namespaces):
        await announce_leaving(world, "ops/blue", **{"activation": [], "scaling": []} | namespaces)
        return await world.acts_after(1), world.blue.is_releasing("chat")

    world.add_lease("blue", year=2020, holder="")
    await world.acts_after(0)
    assert await announce(activation=["chat"]) == (True, True)
    assert not world.blue.is_releasing("search")
    assert await announce(activation=["chat"], scaling=["chat"]) == (False, True)

    world.blue = world.installation("blue")
    assert await world.acts_after(1)
    assert await announce(scaling=["chat"]) == (False, False)
    assert await announce() == (True, False)
    assert await announce(activation=["chat"], scaling=["chat"]) == (False, True)
    assert await world.acts_after(1801)
    assert not world.blue.is_releasing("chat")

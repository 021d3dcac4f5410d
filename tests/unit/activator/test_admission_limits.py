"""The admission filter's limits and both IP families, with real sockets in this process."""

import asyncio
import socket
from time import monotonic

import pytest

from support.cluster import eventually
from support.ports import unused_port
from upswell.activator.admission import UNLINKED_WAIT_SECONDS, WAIT_SECONDS
from upswell.activator.routes import RouteTable
from upswell.link.messages import ChangeSources, Isolation, Port, Route, SetSources
from upswell.network.addresses import pack

MOST_WAITING = 8


class Guarded:
    def __init__(self, host):
        self.table = RouteTable(host, linger_seconds=1, sockets=8 * MOST_WAITING)
        self.port, self.writers = unused_port(), []
        self.table.update_sources(SetSources("key", (), []))
        route = Route("id", "shop/chat", (Port("web", self.port, "tcp"),), ingress={"web": (Isolation("key"),)})
        self.table.set_route(route, serial=1, retiring=False)
        self.throttler = self.table.entries["id"].throttler

    @property
    def refused(self):
        return self.throttler.stats.outcomes["not_admitted"]

    def admit(self, address):
        self.table.update_sources(ChangeSources("key", [pack(address)], []))

    async def call(self, source):
        host = "::1" if ":" in source else "127.0.0.1"
        _, writer = await asyncio.open_connection(host, self.port, local_addr=(source, 0))
        self.writers.append(writer)

    async def until(self, *, waiting, admitted=0, refused=0):
        def has_counts():
            assert (self.table.admission.pending, len(self.throttler.connections), self.refused) == (
                waiting,
                admitted,
                refused,
            )
            return True

        await eventually(has_counts, interval=0.01)


@pytest.fixture
async def guarded(request):
    yield (made := Guarded(getattr(request, "param", "127.0.0.1")))
    for writer in made.writers:
        writer.transport.abort()
    made.table.admission.tick(monotonic() + UNLINKED_WAIT_SECONDS, linked_since=None)
    made.table.drop("id")


async def test_one_callers_flood_keeps_no_new_pod_out_and_takes_nothing_from_the_route(guarded):
    await guarded.call("127.78.1.1")
    for _ in range(50):
        await guarded.call("127.78.1.2")
    await guarded.until(waiting=MOST_WAITING, refused=51 - MOST_WAITING)
    assert (guarded.throttler.sockets.used, guarded.throttler.memory.used) == (0, 0)

    guarded.admit("127.78.1.1")
    await guarded.until(waiting=MOST_WAITING - 1, admitted=1, refused=51 - MOST_WAITING)


@pytest.mark.parametrize(
    ("linked_after", "refused_after"), [(-100, WAIT_SECONDS), (10, 10 + WAIT_SECONDS), (None, UNLINKED_WAIT_SECONDS)]
)
async def test_a_caller_waits_until_a_leader_has_had_time_to_name_it(guarded, linked_after, refused_after):
    before = monotonic()
    await guarded.call("127.78.1.1")
    await guarded.until(waiting=1)
    linked_since = None if linked_after is None else before + linked_after

    guarded.table.admission.tick(before + refused_after - 0.01, linked_since=linked_since)
    assert guarded.refused == 0
    guarded.table.admission.tick(monotonic() + refused_after, linked_since=linked_since)
    assert guarded.refused == 1


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6")
@pytest.mark.parametrize("guarded", [""], indirect=True)
async def test_one_port_takes_both_families_and_judges_each_by_its_own_address(guarded):
    guarded.admit("127.78.1.1")
    await guarded.call("127.78.1.1")
    await guarded.call("::1")
    await guarded.until(waiting=1, admitted=1)
    guarded.admit("::1")
    await guarded.until(waiting=0, admitted=2)

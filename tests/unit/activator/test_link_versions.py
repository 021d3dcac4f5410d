"""During a rolling upgrade, the leader and its activators are of different releases."""

from types import SimpleNamespace

import msgspec
import pytest

from upswell.control.link.records import Assignment, Session
from upswell.link.channel import DOWN, UP
from upswell.link.messages import VERSION, Grant, Isolation, Port, Report, Route, RouteReport, SetRoute
from upswell.network.directory import Directory
from upswell.network.policies import Sources
from upswell.network.source_sets import SourceSets

FIRST_RELEASES_ROUTE = {
    "id": "id",
    "name": "default/chat",
    "ports": [{"name": "web", "listen": 20000, "protocol": "http"}],
    "pods": [],
    "hold_timeout": 300.0,
    "max_held": 10_000,
    "max_concurrency": 0,
    "ignore_paths": ["/health"],
    "in_path": True,
}
ROUTE = Route("id", "default/chat", (Port("web", 20000),), ignore_paths=("/health",))


def received(route):
    return DOWN.decode(msgspec.msgpack.encode({"type": "SetRoute", "serial": 1, "route": route})).route


def test_an_activator_reads_an_older_leaders_route():
    assert received(FIRST_RELEASES_ROUTE) == ROUTE


def test_an_activator_skips_a_newer_leaders_fields():
    assert received(FIRST_RELEASES_ROUTE | {"unknown": ["a"]}) == ROUTE


@pytest.mark.parametrize(
    ("decoder", "message", "wire"),
    [
        (DOWN, Grant(3, "id", {"a": 1}), {"type": "Lend", "serial": 3, "route_id": "id", "slots": {"a": 1}}),
        (
            UP,
            Report([RouteReport("id", grant_serial=3, held=1)]),
            {"type": "Report", "routes": [{"id": "id", "lend_serial": 3, "held": 1}]},
        ),
    ],
)
def test_grants_and_reports_keep_the_first_releases_names(decoder, message, wire):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(message)) == wire
    assert decoder.decode(msgspec.msgpack.encode(wire)) == message


def test_a_route_carries_its_last_grant_under_the_first_releases_name():
    assert msgspec.to_builtins(SetRoute(1, ROUTE, grant_serial=3))["lend_serial"] == 3


def test_an_older_activator_is_let_in_and_finds_every_field_that_it_knows():
    message = SetRoute(1, msgspec.structs.replace(ROUTE, ignore_user_agents=("uptime-check",)))
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(message))["route"]
    sent["ports"] = [{name: port[name] for name in FIRST_RELEASES_ROUTE["ports"][0]} for port in sent["ports"]]
    assert (VERSION, {name: sent[name] for name in FIRST_RELEASES_ROUTE}) == (1, FIRST_RELEASES_ROUTE)


def test_an_older_activator_is_sent_no_message_that_it_cannot_read():
    hello = UP.decode(msgspec.msgpack.encode({"type": "Hello", "version": 1, "token": "t"}))
    source_set, sent = SourceSets(Directory()).of(Sources()), []
    session = Session("uid", "name", 0, channel=SimpleNamespace(send=sent.append), follows_shards=hello.follows_shards)
    route = msgspec.structs.replace(ROUTE, ingress={"web": (Isolation(source_set.key),)})

    Assignment(session).send(route, frozenset([source_set]), retiring=False)

    assert ([type(message) for message in sent], session.source_sets) == ([SetRoute], set())

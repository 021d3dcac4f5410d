"""Telling the operator's replicas about their routes' load: what has changed, and when that is worth a message."""

import asyncio
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

import msgspec

from upswell.activator.metrics import WAKE_SECONDS
from upswell.activator.throttler import Throttler
from upswell.link import messages
from upswell.link.channel import Channel
from upswell.link.messages import BeaconCall, Down, FirstByte, RouteReport

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_URGENT_GAP_SECONDS = 0.002


class ReportedRoute(Protocol):
    """A route, as the reporter needs it."""

    throttler: Throttler

    def report(self, now: float) -> RouteReport: ...


class _Summary(NamedTuple):
    state: object
    """Any change in this is worth a message."""
    connections: int


@dataclass(slots=True)
class _Sent:
    """What one replica has been told."""

    routes: dict[str, _Summary] = field(default_factory=dict)
    draining: bool = False
    at: float = -math.inf


class Reporter:
    """Sends each route's report to its owner when it has changed, or to every replica if it has no owner."""

    def __init__(self, routes: Mapping[str, ReportedRoute]) -> None:
        self.draining = False
        self._routes = routes
        self._sent: dict[Channel[Down], _Sent] = {}
        self._owners: dict[str, Channel[Down]] = {}
        self._urgent: set[str] = set()
        self._urgent_at = -math.inf

    @property
    def connected(self) -> bool:
        return bool(self._sent)

    def attach(self, channel: Channel[Down]) -> None:
        """Start on a new connection, with a report of every route that has no owner."""
        self._sent[channel] = _Sent()
        self._report_to(channel)

    def detach(self, channel: Channel[Down]) -> None:
        self._sent.pop(channel, None)

    def set_owner(self, route_id: str, channel: Channel[Down] | None) -> None:
        if self._owners.get(route_id) is not channel:
            self._owners.pop(route_id, None)
            self._owners |= {route_id: channel} if channel else {}
            self.report_soon(route_id)

    def report_soon(self, route_id: str) -> None:
        if not self._urgent:
            wait = self._urgent_at + _URGENT_GAP_SECONDS - monotonic()
            asyncio.get_running_loop().call_later(max(0, wait), self._report_urgent)
        self._urgent.add(route_id)

    def _report_urgent(self) -> None:
        urgent, self._urgent, self._urgent_at = self._urgent, set(), monotonic()
        self.report(urgent)

    def report(self, route_ids: set[str] | None = None) -> None:
        """Report what has changed in these routes, or in all. An empty report shows that we are still here."""
        for channel in self._sent:
            self._report_to(channel, route_ids)

    def _report_to(self, channel: Channel[Down], route_ids: set[str] | None = None) -> None:
        now, message, summaries, sent = monotonic(), messages.Report(draining=self.draining), {}, self._sent[channel]
        due = now - sent.at >= (_HEARTBEAT_SECONDS if sent.routes else messages.PING_SECONDS)
        for route_id in route_ids or self._routes.keys() | sent.routes.keys():
            if self._owners.get(route_id, channel) is channel and (route := self._routes.get(route_id)):
                report, before = route.report(now), sent.routes.get(route_id)
                if (summary := _summarize(report, route.throttler)) != before:
                    message.routes.append(report)
                    summaries[route_id] = summary
                    # A new count of connections waits for a message that is sent anyway, unless it is zero.
                    due |= before is None or before.state != summary.state or not summary.connections
            elif sent.routes.pop(route_id, None):
                message.dropped.append(route_id)
        if due or message.dropped or self.draining != sent.draining:
            sent.routes |= summaries
            sent.at, sent.draining = now, self.draining
            channel.send(message)

    def ask(self, call: BeaconCall) -> bool:
        """False if the route has no owner to ask."""
        if (channel := self._owners.get(call.route_id)) is None or channel not in self._sent:
            return False
        channel.send(messages.Report(draining=self._sent[channel].draining, beacon_calls=[call]))
        return True

    def woke(self, name: str, timeline: FirstByte) -> None:
        seen = timeline.seen_ago
        WAKE_SECONDS.observe(seen)
        log.info(
            "%s woke: address known after %.3f s, pod admitted after %.3f s, first byte after %.3f s",
            *(name, seen - timeline.address_ago, seen - timeline.admitted_ago, seen),
        )
        if channel := self._owners.get(timeline.route_id):
            channel.send(timeline)

    async def say_goodbye(self) -> None:
        self.report()
        channels, self._sent = list(self._sent), {}
        for channel in channels:
            channel.send(messages.Goodbye())
        await asyncio.gather(*(channel.finish() for channel in channels))


def _summarize(report: RouteReport, throttler: Throttler) -> _Summary:
    """A report's ages grow by themselves, so the summary has the moments that they stand for."""
    ageless = msgspec.structs.replace(
        report, active_ago=report.active_ago == 0, oldest_held_ago=None, timed_out_ago=None, connections=0
    )
    moments = throttler.stats.active_at, throttler.stats.timed_out_at, throttler.held_since()
    return _Summary((ageless, moments), report.connections)

"""The activators as a replica sees them: it publishes its routes to them, and reads their load."""

import asyncio
import contextlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from upswell.control.link.records import Assignment, Load, RouteState, Session, Timeline
from upswell.control.link.replica import Replica
from upswell.control.link.server import LinkServer
from upswell.control.link.sources import SourcesFeed
from upswell.control.link.trust import Activator, Authenticator
from upswell.kube.client import KubeClient, KubeError
from upswell.link import messages
from upswell.link.channel import Channel, LinkError
from upswell.network.beacons import beacon_problem
from upswell.network.source_sets import SourceSets

log = logging.getLogger(__name__)

GATHERING_SECONDS = 2.0
"""The time that activators need to find a new replica."""
_SWEEP_SECONDS = 1.0
_POD_CHECK_SECONDS = 300.0
_NOTHING_SYNCED = messages.Synced(shards=())


class Listener(Protocol):
    """Receives the activators' news, never from within a call to `Activators`. Its methods must not wait."""

    def request_held(self, route_id: str, node: str, seen_at: float) -> None:
        """An activator holds a request and has no pod for it. `load` already counts the request."""

    def request_seen(self, route_id: str) -> None:
        """A route that was published with `reports_requests` has had one."""

    def first_byte(self, route_id: str, timeline: Timeline) -> None:
        """Called once for each activator that held requests through a wake-up."""

    def changed(self) -> None:
        """An activator has come, gone or drained, or has acknowledged a route, or its problem has changed."""


class Activators:
    """One replica's end of the link. `namespace` and `service_account` are those of the activators' pods."""

    def __init__(
        self,
        kube: KubeClient,
        listener: Listener,
        source_sets: SourceSets,
        replica: Replica,
        *,
        namespace: str,
        service_account: str,
    ) -> None:
        self.gathered = False
        """Activators have had time to find this replica, so one that is not `available` is really missing."""
        self._authenticator = Authenticator(kube, namespace, service_account)
        self._listener = listener
        self._sessions: dict[str, Session] = {}
        self._routes: dict[str, RouteState] = defaultdict(RouteState)
        self.version = 0
        """It changes whenever `available` may have."""
        self._synced = _NOTHING_SYNCED
        self._source_sets, self._replica = source_sets, replica
        replica.subscribe(self._send_peers)
        SourcesFeed(source_sets, lambda: self._sessions.values())

    async def serve(self, host: str, port: int, certificates: Path) -> None:
        """Run while taking part. When cancelled it forgets everything. Raises OSError if it cannot listen."""
        tasks = [asyncio.create_task(each) for each in (self._gather(), self._ping(), self._sweep())]
        try:
            await LinkServer(self._authenticator, certificates, self._run_session, self._replica).serve(host, port)
        finally:
            for task in tasks:
                task.cancel()
            self._sessions, self._routes = {}, defaultdict(RouteState)
            self._synced, self.gathered = _NOTHING_SYNCED, False
            self._replica.take_all_shards(False)

    def available(self, *, splitting: bool = False) -> list[Activator]:
        """During an upgrade, only the new ones are of use for `splitting` a route between revisions."""
        sessions = (it for it in self._sessions.values() if it.follows_shards or not splitting)
        return [it.activator for it in sessions if it.activator and it.channel and not it.draining]

    def publish(
        self,
        route: messages.Route,
        to: Iterable[str],
        *,
        earlier: Mapping[str, str] | None = None,
        reports_requests: bool = False,
    ) -> None:
        """Send the route to these uids. Others that have it get it too, as retiring, until their clients stop coming.

        `earlier` gives the pod name, by uid, of each activator that the stored slices name. Only the first call for a
        route reads it.
        """
        state, to, now = self._routes[route.id], frozenset(to), time.monotonic()
        state.reports_requests = reports_requests
        if state.route is None:
            named = [self._sessions.setdefault(uid, Session(uid, name, now)) for uid, name in (earlier or {}).items()]
            unheard = [session for session in named if session.uid not in state.reports()]
            state.take_over(route, unheard, now, self._replica.epoch)
        elif (state.route, state.to) == (route, to):
            return
        state.route, state.to = route, to
        state.source_sets = frozenset(self._source_sets[key] for key in route.source_keys)
        self._update(state, to | state.assignments.keys())

    def withdraw(self, route_id: str) -> None:
        """Retire the route. Activators keep its last pods until their clients have stopped coming."""
        if (state := self._published(route_id)).route:
            state.route = None
            for assignment in state.assignments.values():
                assignment.sent, assignment.announced = None, False
                assignment.session.send(messages.Retire(route_id))

    def disown(self, route_id: str) -> None:
        """Leave the route as it is, for another replica to take up."""
        if self._published(route_id).route:
            for assignment in self._routes.pop(route_id).assignments.values():
                if assignment.session.follows_shards:
                    assignment.session.send(messages.Disown(route_id))

    def mark_synced(self, shards: Iterable[int] = (0,), shard_count: int = 1) -> None:
        """Declare that every route of these shards has been published.

        Once all shards are synced, on whichever replicas, activators retire any other route and turn ready.
        """
        if (synced := messages.Synced(tuple(sorted(shards)), shard_count)) != self._synced:
            self._synced = synced
            for session in self._sessions.values():
                self._sync(session)

    def acknowledged(self, route_id: str) -> set[str]:
        """The activators that listen on every port of the route."""
        state = self._published(route_id)
        ports = {port.listen for port in state.route.ports if port.listen} if state.route else set()
        return {uid for uid, report in state.reports().items() if ports <= set(report.listening)}

    def reached(self, route_id: str) -> set[str]:
        """The activators that recently connected to a ready pod on every port."""
        return {uid for uid, report in self._published(route_id).reports().items() if report.reached}

    def problems(self, route_id: str) -> dict[str, str]:
        """By activator, why it does not listen or has reached no pod."""
        return {uid: report.problem for uid, report in self._published(route_id).reports().items() if report.problem}

    def load(self, route_id: str) -> Load:
        state = self._published(route_id)
        return state.load(time.monotonic()) if state.route else Load()

    def _published(self, route_id: str) -> RouteState:
        """The route's state, or an empty one if it is not published."""
        state = self._routes.get(route_id)
        return state if state and state.route else RouteState()

    def _routes_of(self, session: Session) -> dict[str, RouteState]:
        return {route_id: state for route_id, state in self._routes.items() if session.uid in state.assignments}

    def _update(self, state: RouteState, uids: Iterable[str] = ()) -> None:
        """Send the route to those of `uids` that lack it, announce their held requests, and rebalance the slots."""
        if state.route is None:
            return
        for uid in uids:
            if (session := self._sessions.get(uid)) and session.activator and session.channel:
                assignment = state.assign(session) if uid in state.to else state.assignments.get(uid)
                if assignment:
                    assignment.send(state.route, state.source_sets, retiring=uid not in state.to, epoch=state.epoch)
                    self._announce(state.route.id, session.activator.node, assignment)
        if state.route.max_concurrency and not state.rebalance_due:
            state.rebalance_due = True
            _soon(lambda: state.rebalance(gathered=self.gathered))

    def _announce(self, route_id: str, node: str, assignment: Assignment) -> None:
        wanting = assignment.report is not None and assignment.report.wanting
        if wanting and not assignment.announced:
            _soon(self._listener.request_held, route_id, node, assignment.allocation.held_since)
        assignment.announced = wanting

    def _sync(self, session: Session) -> None:
        if session.follows_shards:
            session.send(self._synced)
        elif len(self._synced.shards) == self._synced.shard_count:
            for route_id, state in self._routes_of(session).items():
                if state.route is None:
                    session.send(messages.Retire(route_id))
            session.send(messages.Synced())

    def _send_peers(self) -> None:
        peers = messages.Peers(self._replica.peers())
        for session in self._sessions.values():
            if session.follows_shards:
                session.send(peers)

    def _serve_older_activators(self) -> None:
        """They follow the leader alone, which must then have every route."""
        older = [it for it in self._sessions.values() if it.activator and not it.follows_shards]
        self._replica.take_all_shards(bool(older) and self._replica.leads)
        for session in older if not self._replica.leads else ():
            if session.channel:
                self._disconnect(session)

    async def _run_session(self, activator: Activator, channel: Channel[messages.Up], follows_shards: bool) -> None:
        """Read an activator's messages until it ends, loses this connection, or replaces it with another."""
        first = await channel.receive()
        if not isinstance(first, messages.Report):
            raise LinkError("the first message is not a report")
        session = self._connect(activator, channel, first, follows_shards)
        log.info("the activator on %s is connected", activator.node)
        check_at = time.monotonic() + _POD_CHECK_SECONDS * random.uniform(0.5, 1)
        try:
            while not isinstance(message := await channel.receive(), messages.Goodbye) and session.channel is channel:
                self._receive(session, activator.node, message)
                if session.heard_at > check_at:
                    check_at += _POD_CHECK_SECONDS
                    with contextlib.suppress(KubeError):
                        if await self._authenticator.live_pod(session.name, session.uid) is None:
                            break
            if session.channel is channel:
                log.info("the activator on %s has stopped", activator.node)
                self._forget(session)
        except LinkError as error:
            if session.channel is channel:
                log.warning("lost the activator on %s: %s", activator.node, error)
        finally:
            if session.channel is channel:
                self._disconnect(session)

    def _connect(
        self, activator: Activator, channel: Channel[messages.Up], first: messages.Report, follows_shards: bool
    ) -> Session:
        session = self._sessions.setdefault(activator.uid, Session(activator.uid, activator.name, time.monotonic()))
        self._disconnect(session)
        session.activator, session.channel, session.follows_shards = activator, channel, follows_shards
        first.dropped = list(self._routes_of(session).keys() - {report.id for report in first.routes})
        self._receive(session, activator.node, first)
        for state in self._routes.values():
            if session.uid in state.to:
                self._update(state, [session.uid])
        self._sync(session)
        if follows_shards:
            session.send(messages.Peers(self._replica.peers()))
        else:
            self._serve_older_activators()
        return session

    def _disconnect(self, session: Session) -> None:
        """The activator keeps its routes and its slots, since it may still be serving."""
        if session.channel:
            session.channel.abort()
        session.channel, session.source_sets = None, set()
        self.version += 1
        for state in self._routes_of(session).values():
            state.assignments[session.uid].disconnect()
            self._update(state)
        _soon(self._listener.changed)

    def _forget(self, session: Session) -> None:
        self._disconnect(session)
        for state in self._routes_of(session).values():
            del state.assignments[session.uid]
        del self._sessions[session.uid]

    def _receive(self, session: Session, node: str, message: messages.Up) -> None:
        now = session.heard_at = time.monotonic()
        if isinstance(message, messages.FirstByte) and self._published(message.route_id).route:
            ages = message.seen_ago, message.address_ago, message.first_byte_ago
            _soon(self._listener.first_byte, message.route_id, Timeline(node, *(now - age for age in ages)))
        elif isinstance(message, messages.Report):
            changed, session.draining = session.draining != message.draining, message.draining
            self.version += changed
            for route_id in message.dropped:
                changed |= self._routes[route_id].drop(session.uid)
                self._update(self._routes[route_id])
            for report in message.routes:
                changed |= self._routes[report.id].record(session, report, now)
                self._update(self._routes[report.id], [session.uid])
                if self._routes[report.id].reports_requests and report.active_ago is not None:
                    _soon(self._listener.request_seen, report.id)
            for call in message.beacon_calls:
                self._judge(session, call)
            if changed:
                _soon(self._listener.changed)

    def _judge(self, session: Session, call: messages.BeaconCall) -> None:
        if route := self._published(call.route_id).route:
            problem = beacon_problem(self._source_sets.directory, route.name.partition("/")[0], call.uid, call.address)
            session.send(messages.BeaconVerdict(call, problem))

    def _drop_unused_sources(self) -> None:
        unused = {session: set(session.source_sets) for session in self._sessions.values()}
        for state in self._routes.values():
            for assignment in state.assignments.values():
                unused.get(assignment.session, set()).difference_update(assignment.source_sets)
        for session, source_sets in unused.items():
            session.unfollow(source_sets)

    async def _gather(self) -> None:
        await asyncio.sleep(GATHERING_SECONDS)
        self.gathered = True
        self.version += 1
        for state in self._routes.values():
            self._update(state)
        _soon(self._listener.changed)

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(messages.PING_SECONDS)
            for session in self._sessions.values():
                session.send(messages.Ping())

    async def _sweep(self) -> None:
        """Forget unused routes and departed activators. Only the API server can tell a lost link from an ended pod."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for route_id in [key for key, state in self._routes.items() if not (state.route or state.assignments)]:
                del self._routes[route_id]
            self._drop_unused_sources()
            self._serve_older_activators()
            for session in [session for session in self._sessions.values() if session.channel is None]:
                with contextlib.suppress(KubeError):
                    if self._routes_of(session) and await self._authenticator.may_be_serving(session.name, session.uid):
                        continue
                    if session.channel is None and self._sessions.get(session.uid) is session:
                        self._forget(session)


def _soon(callback: Callable[..., None], *arguments: object) -> None:
    """Run it from the event loop, where its failure cannot end an activator's link."""
    asyncio.get_running_loop().call_soon(callback, *arguments)

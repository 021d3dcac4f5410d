"""Where this installation acts: not where an older one does, and not where a sweep says that it is leaving.

An installation is named by its Lease, and signs each status with that name. Whoever finds another name in a status
reads that Lease, which tells its age, its namespaces, and whether it is still being renewed. A signature counts
only in its own namespace, so a tenant who forges one stops nobody else's autoscalers.
"""

import asyncio
import contextlib
import json
import logging
import math
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from prometheus_client import Gauge

from upswell.api.autoscaler import GROUP
from upswell.cache.autoscalers import Autoscaler
from upswell.control.options import Options
from upswell.control.sharding.membership import INSTALLATION_DURATION, WATCHED_NAMESPACES
from upswell.kube.client import ApiError, Json, KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.resources import LEASES
from upswell.runtime.events import EventRecorder, Subject
from upswell.runtime.retry import wait_at_most

log = logging.getLogger(__name__)

_CONDITION = "Managed"
_OVERLAP = "OtherInstallation"
_SIGNATURE = re.compile(r"managed by the installation ([a-z0-9-]{1,63}/[a-z0-9][a-z0-9.-]{0,252})")
_LOOK_EVERY = 2.0
_GONE_AFTER = 2 * INSTALLATION_DURATION
"""Longer than any release takes to replace a leader that died."""
_MOST_PER_NAMESPACE = 4
_LEAVING = f"{GROUP}/leaving"
_LEAVING_SECONDS = 1800.0
"""If no new operator has replaced us by then, the upgrade that the sweep prepared has been given up."""
_YIELDED = Gauge("upswell_yielded_namespaces", "Namespaces that are left to an older installation.")


@dataclass(slots=True)
class OtherInstallation:
    """Another installation, as one namespace knows it. Times are on our own monotonic clock."""

    subject: Subject
    signed_at: float
    lease: Json | None = None
    """As last read, and None before the first answer. It is empty if we have never been allowed to read it."""
    renewed_at: float = -math.inf
    comes_first: bool = False
    announced_under: str | None = None
    """Who held our own Lease when we last said that it comes first."""

    def note(self, lease: Json, *, now: float) -> None:
        """A Lease that vanishes runs out like any other: an API server that has just started refuses everyone."""
        if lease.get("spec", {}).get("holderIdentity") and lease != self.lease:
            self.renewed_at = now
        self.lease = lease or self.lease or {}

    def outranks(self, ours: Json, *, now: float) -> bool:
        """`ours` is our own Lease. An installation that has none is the youngest."""
        if not self.lease or now - self.renewed_at > _GONE_AFTER:
            return False
        watched = _annotations(self.lease).get(WATCHED_NAMESPACES, "").split(",")
        is_older = not ours or _precedence(self.lease) < _precedence(ours)
        return bool({"*", self.subject.namespace} & {*watched}) and is_older


class Installations:
    """Decides in which namespaces this installation acts."""

    def __init__(
        self,
        client: KubeClient,
        events: EventRecorder,
        options: Options,
        lease_namespace: str,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_change = on_change
        self._client = client
        self._events = events
        self._name = f"{lease_namespace}/{options.lease_name}" if options.leader_election else None
        self._others: dict[str, dict[str, OtherInstallation]] = {}
        """By namespace, and then by name."""
        self._avoided: set[str] = set()
        self._has_news = asyncio.Event()
        self._notice: str | None = None
        self._noticed_at = -math.inf
        self._leaving: dict[str, Collection[str]] = {}

    def acts_in(self, namespace: str) -> bool:
        return namespace not in self._avoided and namespace not in self._leaving.get("scaling", ())

    def is_releasing(self, namespace: str) -> bool:
        """Whether activation is about to be turned off there, so that its Services must get their own routes back."""
        return namespace in self._leaving.get("activation", ())

    def sign(self, status: Json) -> Json:
        """The signature is a condition, since AIBrix's CRD drops the fields that are only ours."""
        others = [it for it in status.get("conditions", ()) if it["type"] != _CONDITION]
        if not self._name or not others:
            return status
        ours = {"type": _CONDITION, "status": "True", "reason": "Installation"}
        ours["message"] = f"managed by the installation {self._name}"
        ours["lastTransitionTime"] = min(it["lastTransitionTime"] for it in others)
        return status | {"conditions": [*others, ours]}

    def observe(self, autoscaler: Autoscaler) -> None:
        name, namespace = signer(autoscaler.stored_status), autoscaler.identity.namespace
        if name is None or name == self._name:
            return
        others = self._others.setdefault(namespace, {})
        if other := others.get(name):
            other.subject, other.signed_at = autoscaler.subject, time.monotonic()
        elif len(others) < _MOST_PER_NAMESPACE:
            others[name] = OtherInstallation(autoscaler.subject, time.monotonic())
            self._avoided.add(namespace)
            self._has_news.set()
            self._on_change()

    async def run(self, watched_lease: Callable[[], Json | None] = lambda: None) -> None:
        """`watched_lease` spares us a call for our own, if a watch has it."""
        while True:
            self._has_news.clear()
            names = list({name for others in self._others.values() for name in others})
            theirs = await asyncio.gather(*map(self._read, names)) if names else []
            ours = watched_lease() or await self._read(self._name)
            before = set(self._avoided), self._leaving
            self._judge(ours, dict(zip(names, theirs, strict=True)), now=time.monotonic())
            if ours is not None:
                self._follow_sweep(_annotations(ours).get(_LEAVING, ""), now=time.monotonic())
            if before != (self._avoided, self._leaving):
                self._on_change()
            await wait_at_most(self._has_news, _LOOK_EVERY)

    async def _read(self, name: str | None) -> Json | None:
        """Empty if the Lease is gone or closed to us, as after an uninstall. None if there was no answer."""
        try:
            return await self._client.get(LEASES.path(*name.split("/")), retry=False) if name else {}
        except KubeError as error:
            return {} if isinstance(error, ApiError) and error.status in (403, 404) else None

    def _follow_sweep(self, notice: str, *, now: float) -> None:
        """A notice that was there when we started was meant for the operator that we replace."""
        if self._notice not in (None, notice):
            self._leaving, self._noticed_at = {}, now
            with contextlib.suppress(ValueError, LookupError, TypeError):
                self._leaving = {part: {*json.loads(notice)[part]} for part in ("activation", "scaling")}
                log.info("a sweep says which namespaces we are about to leave: %s", notice)
        elif now - self._noticed_at > _LEAVING_SECONDS:
            self._leaving = {}
        self._notice = notice

    def _judge(self, ours: Json | None, leases: dict[str, Json | None], *, now: float) -> None:
        for namespace, others in list(self._others.items()):
            for name, other in list(others.items()):
                if ours is None or (lease := leases.get(name)) is None:
                    # While we cannot reach the API server, it may be that the other installation cannot either.
                    other.renewed_at = now if other.comes_first else other.renewed_at
                    continue
                other.note(lease, now=now)
                other.comes_first = other.outranks(ours, now=now)
                self._announce(name, other, ours.get("spec", {}).get("holderIdentity", ""))
                if not other.comes_first and now - other.signed_at > _GONE_AFTER:
                    del others[name]
            is_avoided = any(it.comes_first or it.lease is None for it in others.values())
            (self._avoided.add if is_avoided else self._avoided.discard)(namespace)
            if not others:
                del self._others[namespace]
        _YIELDED.set(sum(any(it.comes_first for it in others.values()) for others in self._others.values()))

    def _announce(self, name: str, other: OtherInstallation, our_leader: str) -> None:
        """Again for each of our leaders, since only a leader's `events` are written."""
        namespace = other.subject.namespace
        if other.comes_first and other.announced_under != our_leader:
            message = (
                f"{self._name or 'an operator without a Lease'} leaves the namespace {namespace} to the older "
                f"installation {name}, which also watches it; take it out of watchNamespaces in one of them"
            )
            fields = {"namespace": namespace, "name": other.subject.name, "event": "warning", "reason": _OVERLAP}
            log.warning("%s", message, extra={"fields": fields})
            self._events.record(other.subject, _OVERLAP, message, warning=True)
        elif not other.comes_first and other.announced_under is not None:
            log.info("the installation %s no longer comes first in the namespace %s", name, namespace)
        other.announced_under = our_leader if other.comes_first else None


async def announce_leaving(
    client: KubeClient, name: str | None, *, activation: Collection[str], scaling: Collection[str]
) -> bool:
    """Tell an installation where to release its Services, and where to stop scaling. Returns whether it has a leader.

    This replaces any earlier notice, and waits until the operator has had time to read it.
    """
    notice = json.dumps({"activation": sorted(activation), "scaling": sorted(scaling), "time": time.time()})
    with ignoring(404):
        while name:
            with ignoring(409):
                lease = await client.get(path := LEASES.path(*name.split("/")))
                lease["metadata"]["annotations"] = _annotations(lease) | {_LEAVING: notice}
                await client.replace(path, lease)
                has_leader = bool(lease["spec"].get("holderIdentity"))
                await asyncio.sleep(_LOOK_EVERY + 1 if has_leader and (activation or scaling) else 0)
                return has_leader
    return False


def signer(status: Json) -> str | None:
    """The installation that wrote this status, as the namespace/name of its Lease."""
    messages = (it.get("message", "") for it in status.get("conditions") or () if it.get("type") == _CONDITION)
    found = _SIGNATURE.fullmatch(next(messages, ""))
    return found[1] if found else None


def _annotations(lease: Json) -> dict[str, str]:
    return dict(lease.get("metadata", {}).get("annotations", {}))


def _precedence(lease: Json) -> tuple[str, str]:
    """The API server set both times. They have whole seconds, so the UID breaks a tie."""
    return lease["metadata"]["creationTimestamp"], lease["metadata"]["uid"]

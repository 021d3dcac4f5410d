"""What the controllers know of each other. None of them imports another."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from upswell.control.sharding.lock import Lock
from upswell.kube.client import Json
from upswell.placement.cluster import Cluster
from upswell.placement.verdicts import Verdict
from upswell.revisions.canary import Tally
from upswell.runtime.conditions import Condition
from upswell.sources.load import Traffic
from upswell.sources.pods import Pod
from upswell.sources.reader import Problem

_NOT_YET = Problem("WaitingForSamples", "the activators have not reported yet")


@dataclass(frozen=True, slots=True)
class Creation:
    """The pod as the API server stored it, or no pod and a verdict that says why."""

    verdict: Verdict
    pod: Json | None = None


class Placer(Protocol):
    """The scheduler, as a wake-up and a pool use it."""

    @property
    def cluster(self) -> Cluster: ...

    @property
    def synced(self) -> bool: ...

    @property
    def twin_lock(self) -> Lock:
        """Held while a hand-over's twin comes and goes, so that two twins do not count on the same room."""

    async def create_pod(self, namespace: str, manifest: Json, *, preferred_node: str | None = None) -> Creation: ...

    def twin_hazard(self, pod: Json) -> str | None: ...

    def rate_nodes(self, namespace: str, template: Json, nodes: Iterable[str]) -> dict[str, int]: ...


class Drainer(Protocol):
    """The activators of a Service whose every request passes them."""

    def requests_by_pod(self) -> dict[str, int]: ...

    async def drain(self, pods: Iterable[Pod]) -> list[Pod]:
        """Give these pods no new work, and return those that have none left."""

    def mark_terminating(self, pods: Iterable[Pod]) -> None:
        """The lower count has been written."""

    def cancel_drain(self) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class ActivationView:
    """A snapshot of one target's activation: figures for its scalers, and words for its status."""

    able: Condition = Condition(None, "Starting", "the Service has not been looked at yet")  # noqa: RUF009
    outage: Condition | None = None
    """Why requests are not being served, if the activators know."""
    wakeable: bool = True
    traffic: Traffic = Traffic(problem=_NOT_YET)  # noqa: RUF009
    uncounted: int = 0
    """1 while a first pod stands for a replica that the target's spec lacks."""
    status: Json | None = None
    warnings: tuple[str, ...] = ()
    drainer: Drainer | None = None
    standby: Condition | None = None
    """None if the spec does not ask for it."""
    waits_for_request: bool = False
    """It is asleep, and has no schedule, pool or RevisionSet that could want a pod."""
    needs_no_scrape: bool = False
    """It is on standby, and the activators would see any request."""
    replacing: int = 0
    """1 while a pod that cannot grow back needs another beside it."""
    retiring: frozenset[str] = frozenset()
    """The UID of that pod, once the other is ready."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SleepView:
    """What a pool needs to know of one member's activation. Without one, it can neither sleep early nor take turns."""

    wants_pod: bool = False
    """It would be woken now, if it had room."""
    is_waking: bool = False
    held_since: float | None = None
    hold_timeout: float = 0
    idle_for: float | None = None
    """Set if it could go to sleep now, and be woken again."""
    is_on_standby: bool = False
    can_hold: bool = False
    """Every request passes an activator, which could hold it while the member is without a pod."""
    requests_by_pod: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class RevisionView:
    """One revision as the activators have it."""

    serving: int = 0
    """Its ready pods that get new work."""
    unreached: str | None = "it has no route yet"
    targets: Mapping[str, int | str | None] = field(default_factory=dict)
    """The pods' port for each of the RevisionSet's. None where its own Service has no port to match."""
    held: int = 0
    active_at: float | None = None
    tally: Tally = Tally()  # noqa: RUF009


@dataclass(frozen=True, slots=True, kw_only=True)
class SplitView:
    """A snapshot of one RevisionSet's routes."""

    refusal: Condition | None = None
    """Why it can have none."""
    outage: Condition | None = None
    """Why a request to one of its Services would not get to an activator."""
    revisions: Mapping[str, RevisionView] = field(default_factory=dict)
    is_confirmed: bool = False
    """Every activator has the splits that are in force, and has reported on every revision."""


def refused(reason: str, message: str) -> ActivationView:
    traffic = Traffic(problem=Problem(reason, message))
    return ActivationView(able=Condition(False, reason, message), wakeable=False, traffic=traffic)

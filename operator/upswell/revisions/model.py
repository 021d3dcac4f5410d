"""What a rollout observes, what it keeps in status, and what it decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from upswell.api.revision_set import RevisionSetSpec
from upswell.revisions.canary import Tally
from upswell.scaling.recommendation import Bounds


@dataclass(frozen=True, slots=True, kw_only=True)
class Revision:
    """What is known of one revision at one moment."""

    replicas: int = 0
    pods: int = 0
    """Those that are not stopping."""
    placed: int = 0
    """Those of `pods` that have a node."""
    ready: int = 0
    serving: int = 0
    """Those of `ready` that are not draining."""
    stopping: int = 0
    min_replicas: int = 0
    max_replicas: int = 1
    is_paused: bool = False
    load: float = 0
    """This second's load, in pods of size 1."""
    external_load: float | None = None
    """What its external sources show, if it has any. That is the load of all revisions together."""
    is_load_known: bool = True
    """These loads are complete, and are all that its own autoscaler goes by."""
    size: float = 1
    """How much one of its pods carries. That is 1 for the largest."""
    unreached: str | None = None
    """Why the activators have not got through to a ready pod."""
    trouble: str | None = None
    """Why a pod cannot start, or has stopped serving."""
    no_room: str | None = None
    """Why a pod waits, if another's leaving might let it in."""
    can_stop: bool = True
    """All its requests pass the activators, which can hold them while it has no pod."""
    can_sleep: bool = True
    has_standby: bool = False
    hold_seconds: float = 150
    """For how long its requests can be held, and still be answered if it is then started again."""
    held: int = 0
    is_active: bool = False
    """It has had a request within `IDLE_SECONDS`."""
    tally: Tally = Tally()  # noqa: RUF009


IDLE_SECONDS = 30.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """A RevisionSet at one moment."""

    spec: RevisionSetSpec
    revisions: Mapping[str, Revision]
    wanted: Mapping[str, int] | None
    """The spec's percentages. None while the spec is faulty, when the last good ones hold."""
    tagged: frozenset[str] = frozenset()
    latest: str | None = None
    """The revision of the present template."""
    made: frozenset[str] = frozenset()
    """The revisions that were made from a template."""
    is_current: bool = True
    """Our view is fresh, and every activator has the split that is in force."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """What status remembers of one revision."""

    wanted: int = 0
    started: bool = False
    rejected: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    """A move that is under way."""

    need: float
    """The size of the fleet when it began, in pods of size 1."""
    room: int | None = None
    """While pods are swapped, how many there is room for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stored:
    """All of a rollout that outlives an owner. A new value takes effect once it has been written to status."""

    traffic: Mapping[str, int] = field(default_factory=dict)
    """The weights in force, in the order in which the revisions got traffic."""
    records: Mapping[str, Record] = field(default_factory=dict)
    previous: str | None = None
    move: Move | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The result of one step."""

    stored: Stored
    bounds: Mapping[str, Bounds | None]
    """None leaves a revision to its own autoscaler. One that is left out keeps the bounds that it has."""
    waiting_for: str | None = None
    """What keeps the split from being as asked, short of a failure."""
    failing: Mapping[str, str] = field(default_factory=dict)
    """The revisions that should have traffic and cannot start, with the cause."""

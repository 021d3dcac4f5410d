"""Which revisions may have traffic: those that start, and that do not fail their requests."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from upswell.api.clock import format_duration
from upswell.revisions.canary import Canary, Tallies, Tally, first_step, tally_between
from upswell.revisions.model import IDLE_SECONDS, Observed, Record, Revision, Stored

_HISTORY_SECONDS = 60.0
_ALONE_SECONDS = 15.0
"""In an outage that they share, the revisions' probes fail and recover up to a period apart."""


class Health:
    """Remembers how one RevisionSet's revisions have fared. A new owner finds it all out again, but for rejections."""

    def __init__(self) -> None:
        self.failing: dict[str, str] = {}
        """Why each of these cannot start. Unlike a rejection, that ends when one of its pods is ready."""
        self.unfit: set[str] = set()
        """Those of `failing` that are to have no traffic."""
        self._alone_since: dict[str, float] = {}
        self._canaries: dict[str, Canary] = {}
        self._starting_since: dict[str, float] = {}
        self._history: deque[tuple[float, Tallies]] = deque()
        self._replaced: dict[str, Tally] = {}
        self._is_idle = False

    def records(self, stored: Stored, observed: Observed, now: float) -> dict[str, Record]:
        """The records of the revisions that exist, brought up to date."""
        self._note_requests(observed, now)
        records = {name: _followed(stored.records.get(name, Record()), name, observed) for name in observed.revisions}
        self._find_failing(records, stored.traffic, observed, now)
        verdicts = self._judge(stored.traffic, observed, now) | self._in_the_way(stored, observed)
        for name, record in records.items():
            cause = verdicts.get(name) if observed.spec.auto_rollback else None
            if not (record.wanted or record.started):  # It was only started to try it, so it is not tried again.
                cause = cause or self.failing.get(name)
            if cause and not record.rejected:
                records[name] = replace(record, rejected=cause)
        for name, record in records.items():
            if record.rejected or not (record.wanted or stored.traffic.get(name)):
                self.failing.pop(name, None)
        self._find_unfit(stored.traffic, observed, now)
        return records

    def limit(self, name: str, percent: int) -> int:
        """The most traffic that the revision may have beside others that could serve it."""
        if self.has_passed(name) or (percent and name not in self._canaries):
            return 100
        return self._canaries[name].step if name in self._canaries else self._first_step()

    def has_passed(self, name: str) -> bool:
        return self._is_idle or (name in self._canaries and self._canaries[name].has_passed)

    def on_trial(self) -> dict[str, Tally]:
        """The revisions that have traffic and have yet to pass, with their requests so far."""
        return {name: canary.total for name, canary in self._canaries.items() if not self.has_passed(name)}

    def note_replaced(self, name: str | None) -> None:
        """This revision stops before its successor can start, so its last minute is all there is to compare with."""
        self._replaced = {name: tally_between(self._history[0][1], self._history[-1][1], [name])} if name else {}

    def _note_requests(self, observed: Observed, now: float) -> None:
        history, tallies = self._history, {name: revision.tally for name, revision in observed.revisions.items()}
        if len(history) > 1 and history[-1][0] - history[-2][0] < 1:
            history.pop()
        history.append((now, tallies))
        while now - history[0][0] > _HISTORY_SECONDS:
            history.popleft()
        # TCP connections keep a revision active, but give nothing to judge by.
        earlier = [then for at, then in history if now - at >= IDLE_SECONDS]
        is_quiet = bool(earlier) and not tally_between(earlier[-1], tallies, tallies).requests
        is_active = any(revision.is_active for revision in observed.revisions.values())
        has_unanswered = any(it.total.requests > it.total.succeeded + it.total.failed for it in self._canaries.values())
        self._is_idle = observed.is_current and (not is_active or (is_quiet and not has_unanswered))

    def _first_step(self) -> int:
        (began, before), (ended, after) = self._history[0], self._history[-1]
        in_use = next((at for at, then in self._history if then != before), began)  # It may have been idle at first.
        return first_step(tally_between(before, after, after).requests / max(1, ended - in_use + 1))

    def _find_failing(
        self, records: Mapping[str, Record], traffic: Mapping[str, int], observed: Observed, now: float
    ) -> None:
        deadline, waiting = observed.spec.progress_deadline, {}
        self.failing = {name: cause for name, cause in self.failing.items() if name in records}
        for name, revision in observed.revisions.items():
            if _is_usable(revision) or (revision.ready and name in traffic):
                self.failing.pop(name, None)
            elif revision.replicas and observed.is_current:
                waiting[name] = self._starting_since.get(name, now)
                if revision.trouble and not revision.ready:
                    self.failing[name] = revision.trouble
                elif now - waiting[name] > deadline and name not in self.failing:
                    cause = revision.no_room or (revision.unreached if revision.ready else "no pod is ready")
                    self.failing[name] = f"{cause} after the progressDeadline of {format_duration(deadline)}"
            elif revision.replicas and name in self._starting_since:
                waiting[name] = self._starting_since[name]
        self._starting_since = waiting

    def _find_unfit(self, traffic: Mapping[str, int], observed: Observed, now: float) -> None:
        """Losing its traffic costs a revision all its pods but one, so a fleet must first have failed alone."""
        if len(traffic) > 1 and traffic.keys() <= self.failing.keys():
            self._alone_since, self.unfit = {}, self.failing.keys() - traffic.keys()
            return
        fleets = (name for name in self.failing if name in traffic and observed.revisions[name].replicas > 1)
        self._alone_since = {name: self._alone_since.get(name, now) for name in fleets}
        spared = {name for name, since in self._alone_since.items() if now - since < _ALONE_SECONDS}
        self.unfit = self.failing.keys() - spared

    def _judge(self, traffic: Mapping[str, int], observed: Observed, now: float) -> dict[str, str]:
        names, tallies, verdicts = list(traffic), self._history[-1][1], {}
        self._canaries = {name: canary for name, canary in self._canaries.items() if name in traffic}
        for index, name in enumerate(names):
            replaced = next((tally for other, tally in self._replaced.items() if other != name), None)
            if name not in self._canaries and (index or replaced) and _is_usable_in(observed, name):
                step = max(traffic[name], self._first_step())
                self._canaries[name] = Canary(name, tallies, step=step, now=now, replaced=replaced)
                self._replaced = {}
            deadline = observed.spec.progress_deadline
            if (canary := self._canaries.get(name)) and (
                verdict := canary.observe(tallies, names[:index], deadline=deadline, now=now)
            ):
                verdicts[name] = verdict
        return verdicts

    def _in_the_way(self, stored: Stored, observed: Observed) -> dict[str, str]:
        """A revision that cannot start may keep a pod, but not in room that one with traffic needs."""
        serving = (observed.revisions.get(name) for name in stored.traffic if name not in self.failing)
        is_swapping = stored.move is not None and stored.move.room is not None
        needs_room = any(revision and (revision.no_room or is_swapping) for revision in serving)
        return {
            name: f"{cause}, and its room was needed"
            for name, cause in self.failing.items()
            if needs_room and name not in stored.traffic and (is_swapping or observed.revisions[name].placed)
        }


def _is_usable(revision: Revision) -> bool:
    return bool(revision.ready) and revision.unreached is None


def _is_usable_in(observed: Observed, name: str) -> bool:
    return name in observed.revisions and bool(observed.revisions[name].serving)


def _followed(record: Record, name: str, observed: Observed) -> Record:
    """A rejection ends when the spec asks for the revision anew, or overrules it."""
    wanted = record.wanted if observed.wanted is None else observed.wanted.get(name, 0)
    has_just_started = not record.started and _is_usable(observed.revisions[name])
    is_lifted = (not record.wanted or not observed.spec.auto_rollback) if wanted else has_just_started
    started = record.started or has_just_started or name not in observed.made
    return Record(wanted=wanted, started=started, rejected=None if is_lifted else record.rejected)

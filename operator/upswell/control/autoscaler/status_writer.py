"""Writing one autoscaler's status."""

import logging
import math
import time
from collections.abc import Callable

from upswell.api.autoscaler import Parsed
from upswell.cache.autoscalers import Autoscaler
from upswell.control.autoscaler.status import Outcome, build_status
from upswell.control.autoscaler.status_limiter import Staleness, StatusLimiter, activation_essence
from upswell.control.recorder import Recorder
from upswell.kube.client import Json, KubeClient
from upswell.runtime import conditions
from upswell.runtime.conditions import condition_of
from upswell.scaling.scaler_set import ScalerSet

_ECHO_SECONDS = 30.0
"""By then the watch has shown us our own write, so a stored status that differs is someone else's."""
_REBUILD_SECONDS = 10.0


class StatusWriter:
    """Builds one autoscaler's status, writes it when it is worth a write, and announces changes of its readiness."""

    def __init__(
        self,
        autoscaler: Autoscaler,
        client: KubeClient,
        recorder: Recorder,
        limiter: StatusLimiter,
        sign: Callable[[Json], Json],
    ) -> None:
        self.latest: Json = autoscaler.stored_status
        """The latest status, whether or not it was worth writing."""
        autoscaler.history = list(self.latest.get("scalingHistory", ()))
        self._autoscaler, self._client, self._recorder = autoscaler, client, recorder
        self._limiter, self._sign = limiter, sign
        self._described: Parsed | None = None
        self._summary: object = None
        self._why, self._built_at = "", -math.inf
        self._written = autoscaler.stored_status
        self._written_at = -math.inf
        self._staleness = Staleness()
        self._echo: Json | None = None
        """What the API server kept of the last write. AIBrix's CRD drops the fields that are only ours."""

    @property
    def describes_spec(self) -> bool:
        return condition_of(self.latest, conditions.READY).get("observedGeneration") == self._autoscaler.generation

    async def publish(self, outcome: Outcome, scalers: ScalerSet | None) -> None:
        now = time.monotonic()
        summary = self._summary_of(outcome, scalers, now)
        loads = [it.stable for it in scalers.scalers.values()] if scalers else []
        is_overdue = self._staleness.is_overdue(self._written, self.latest, loads, now=now)
        if summary is not None and summary == self._summary and not is_overdue:
            # Building a status costs more than the decision did, and at most its figures would differ.
            must_wait = self._limiter.must_wait(self._autoscaler.identity.uid, now=now)
            is_same = outcome.why == self._why and now - self._built_at < _REBUILD_SECONDS
            if is_same if must_wait is None else must_wait:
                return
        self._summary = None
        if await self._build_and_write(outcome, scalers, now, is_overdue=is_overdue):
            self._summary, self._why, self._built_at = summary, outcome.why, now

    def _summary_of(self, outcome: Outcome, scalers: ScalerSet | None, now: float) -> object:
        """All that a status at rest depends on, but for figures. None for any other status."""
        autoscaler, decision = self._autoscaler, outcome.decision
        if not decision or not scalers or now - self._written_at <= _ECHO_SECONDS:
            return None
        sleep = outcome.activation
        return (
            sleep
            and (sleep.able, sleep.wakeable, sleep.warnings, sleep.standby, activation_essence(sleep.status or {})),
            sleep and sleep.status and sleep.status.get("held"),
            (autoscaler.parsed, autoscaler.generation, autoscaler.stored_status, scalers.schedule, autoscaler.history),
            (outcome.able, outcome.metrics, outcome.serving, outcome.replicas, outcome.grant),
            (decision.replicas, decision.step.rule, decision.state.ready),
            [(it.panicking, it.sampled_at is None, it.has_lapsed(now=now)) for it in scalers.scalers.values()],
        )

    async def _build_and_write(
        self, outcome: Outcome, scalers: ScalerSet | None, now: float, *, is_overdue: bool
    ) -> bool:
        """False if the write has been put off until the next decision."""
        before = self.latest
        is_edited = self._described is not self._autoscaler.parsed
        self.latest = self._sign(build_status(self._autoscaler, outcome, scalers, before, is_edited=is_edited))
        self._described = self._autoscaler.parsed
        self._announce(before)
        if now - self._written_at > _ECHO_SECONDS and self._autoscaler.stored_status != self._echo:
            self._written = self._autoscaler.stored_status
        # An edit of an annotation changes the settings, but not the generation.
        is_retuned = self._written.get("effectiveSpec") != self.latest.get("effectiveSpec")
        uid = self._autoscaler.identity.uid
        if not is_retuned and self._limiter.is_congested(self._written, self.latest):
            return False
        if (
            is_retuned
            or is_overdue
            or self._limiter.allows(uid, self._written, self.latest, written_at=self._written_at, now=now)
        ):
            self._limiter.in_flight += 1
            try:
                await self._write(self.latest)
            finally:
                self._limiter.in_flight -= 1
            self._written, self._written_at = self.latest, now
            self._staleness.reset()
        return True

    async def _write(self, status: Json) -> None:
        if stored := await self._client.replace_status(self._autoscaler.resource, self._autoscaler.identity, status):
            self._echo = stored.get("status")

    def _announce(self, before: Json) -> None:
        for warning in self.latest.get("warnings", ()):
            if warning not in before.get("warnings", ()):
                self._recorder.warn(self._autoscaler, "DoubtfulSpec", warning)
        was, ready = condition_of(before, conditions.READY), condition_of(self.latest, conditions.READY)
        if ready["reason"] != was.get("reason") and ready["status"] != "Unknown":
            faulty = ready["status"] == "False"
            self._recorder.events.record(self._autoscaler.subject, ready["reason"], ready["message"], warning=faulty)
            self._recorder.log(
                self._autoscaler,
                logging.WARNING if faulty else logging.INFO,
                f"is {'not ready' if faulty else 'ready'}: {ready['message']}",
                {"event": "condition", "ready": not faulty, "reason": ready["reason"]},
            )

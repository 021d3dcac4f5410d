"""One PodAutoscaler's Scalers, and the decision that they make together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from upswell.api.schedules import Schedule
from upswell.api.source import MetricKey
from upswell.api.spec import Spec
from upswell.scaling.recommendation import Bounds, Recommendation, Rule, pods_for
from upswell.scaling.scaler import Scaler
from upswell.scaling.settings import Settings

DECIDE_EVERY = 2
"""Seconds between decisions, unless a sample is urgent."""
_FIRST_READING_SECONDS = 10.0
"""After a restart every metric is blind for a moment, and that is no cause for fallback."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaleState:
    """What is known of the target's replicas and pods when a decision is made."""

    current: int
    """The replicas that the target asks for."""
    ready: int
    lost_readiness_at: float | None = None
    switched_off: bool = False
    """Someone else took the target to zero, against minReplicas."""
    wakeable: bool = True
    """False if the spec has activation, but no request could reach an activator."""
    startup: float | None = None
    """The seconds that its newest pods took to become ready."""
    replacing: int = 0
    """Its pods that are to be replaced. Each gets another beside it, whatever the bounds."""
    bounds: Bounds | None = None
    grant: Bounds | None = None
    """The most that its CapacityPool allows."""


@dataclass(frozen=True, slots=True)
class Decision:
    """The count for one PodAutoscaler, with the state that it was decided on."""

    state: ScaleState
    step: Recommendation
    metric: MetricKey | None
    """The metric that asked for most, if any had data."""
    wanted: int = 0
    """The count before a CapacityPool had its say."""

    @property
    def replicas(self) -> int:
        return self.step.replicas


class ScalerSet:
    """The Scalers of one PodAutoscaler. The highest of their counts wins, and the holds and bounds then apply."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        """With the bounds of the schedule in force."""
        self.schedule: Schedule | None = None
        self.scalers: dict[MetricKey, Scaler] = {}
        self._blind_since: float | None = None
        self.configure(spec)

    def configure(self, spec: Spec, schedule: Schedule | None = None) -> None:
        """Metrics that stay keep their Scaler."""
        for scaler in self.scalers.values():
            scaler.cap_peak(self.spec.max_replicas)
        kept, self.scalers, self.spec, self.schedule = self.scalers, {}, spec.during(schedule), schedule
        for source in spec.metrics_sources:
            settings = Settings.of(spec, source)
            self.scalers[source.key] = scaler = kept.get(source.key) or Scaler(settings)
            scaler.configure(settings)

    def decide(self, state: ScaleState, *, now: float) -> Decision:
        """With activation, the last pod's going and a request's wake-up are decided elsewhere."""
        if state.replacing and state.current:
            return self._with_replacements(state, now)
        asleep = self.spec.activation is not None and state.current == 0
        consulted = {key: scaler for key, scaler in self.scalers.items() if key.scrape_target.can_wake or not asleep}
        steps = {
            key: step
            for key, scaler in consulted.items()
            if (step := scaler.recommend(current=state.current, ready=state.ready, startup=state.startup, now=now))
        }
        metric = max(steps, key=lambda key: (steps[key].replicas, steps[key].needed), default=None)
        step = steps[metric] if metric else Recommendation(state.current, state.current, Rule.BLIND)
        step = self._with_last_pod(self._held(step, state, now), state, now)
        step = self._with_fallback(step, consulted.values(), now)
        step = self._bounded(step, state)
        return Decision(state, self._granted(step, state), metric, step.replicas)

    def needed_now(self, wanted: int, *, current: int, now: float) -> int:
        """How many of the wanted pods the load fills, in either window. What cannot be measured counts as filled.

        The panic window alone dips by chance, and a pod would then be given up only to be asked for again. So does
        a window that is not full yet, and the `current` pods count as filled until it is.
        """
        if any(scaler.is_blind(now=now) for scaler in self.scalers.values()):
            return wanted
        filled = max(pods_for(max(it.stable or 0, it.panic or 0), it.settings.target) for it in self.scalers.values())
        is_known = all(scaler.has_full_window(now=now) for scaler in self.scalers.values())
        return min(wanted, filled if is_known else max(filled, current))

    def permits_sleep(self, *, now: float, is_early: bool = False) -> bool:
        """Idleness overrides the windows, but not an external source that is busy or blind.

        Nor does it override a warm-up, unless the sleep `is_early` anyway, to make room for another.
        """
        return not any(
            (scaler.is_warming(now=now) and not is_early)
            or (key.scrape_target.can_wake and (scaler.is_blind(now=now) or scaler.stable or scaler.panic))
            for key, scaler in self.scalers.items()
        )

    def has_external_load(self, *, now: float) -> bool:
        return any(key.scrape_target.can_wake and it.load_in_pods(now=now) for key, it in self.scalers.items())

    def forget_load(self) -> None:
        """The load from before a sleep, or from before its share of the traffic fell, must not size the fleet after."""
        for scaler in self.scalers.values():
            scaler.forget_load()

    def distrust_history(self, *, now: float) -> None:
        """Its share of the traffic has risen, so the windows show less load than it has."""
        for scaler in self.scalers.values():
            scaler.distrust_history(now=now)

    def load_in_pods(self, *, now: float) -> float:
        """The latest load of its own pods. What an external source shows is that of all revisions together."""
        own = (scaler for key, scaler in self.scalers.items() if not key.scrape_target.can_wake)
        return max((scaler.load_in_pods(now=now) for scaler in own), default=0)

    def _with_replacements(self, state: ScaleState, now: float) -> Decision:
        """The pods of full size are counted by the usual rules, and those that they replace come on top."""
        others = replace(state, current=max(1, state.current - state.replacing), replacing=0, grant=None)
        decision = self.decide(others, now=now)
        is_stopping = self.spec.max_replicas == 0 or (state.bounds is not None and state.bounds.is_zero)
        step = decision.step
        step = step if is_stopping else step.overruled(step.replicas + state.replacing, Rule.REPLACING)
        return Decision(state, self._granted(step, state), decision.metric, step.replicas)

    def _held(self, step: Recommendation, state: ScaleState, now: float) -> Recommendation:
        """On missing or partial data the count may rise, but not fall."""
        if step.replicas >= state.current or state.current <= self._min_replicas(state):
            return step
        if any(scaler.is_blind(now=now) for scaler in self.scalers.values()):
            return step.overruled(state.current, Rule.BLIND)
        if state.lost_readiness_at is not None:
            # An overloaded pod fails its probe and takes its load out of the total.
            until = state.lost_readiness_at + self.spec.observe_window_seconds
            if now < until:
                return step.overruled(state.current, Rule.LOST_READINESS, until)
        return step

    def _with_last_pod(self, step: Recommendation, state: ScaleState, now: float) -> Recommendation:
        """A new owner cannot know when the queue emptied, so it counts from its own first reading of 0."""
        delay = self.spec.behavior.scale_to_zero_delay
        if step.replicas or not (state.current and delay and self.spec.metrics_decide_zero):
            return step
        times = (scaler.zero_since for key, scaler in self.scalers.items() if key.scrape_target.can_wake)
        until = max(now if since is None else since for since in times) + delay
        return step.overruled(1, Rule.ZERO_DELAY, until) if now < until else step

    def _with_fallback(self, step: Recommendation, scalers: Iterable[Scaler], now: float) -> Recommendation:
        fallback = self.spec.fallback
        if fallback is None or not any(scaler.is_blind(now=now) for scaler in scalers):
            self._blind_since = None
            return step
        self._blind_since = now if self._blind_since is None else self._blind_since
        has_begun = all(scaler.sampled_at is not None for scaler in self.scalers.values())
        patience = fallback.after if has_begun else max(fallback.after, _FIRST_READING_SECONDS)
        if now - self._blind_since < patience or step.replicas > fallback.replicas:
            return step
        return step.overruled(fallback.replicas, Rule.FALLBACK)

    def _bounded(self, step: Recommendation, state: ScaleState) -> Recommendation:
        spec = self.spec
        if spec.max_replicas == 0:
            return self._off_by_schedule(step, state)
        if state.switched_off:
            return step.overruled(0, Rule.SWITCHED_OFF)
        if state.bounds and (bounded := self._within(step, state, state.bounds)):
            return bounded
        if step.replicas > spec.max_replicas:
            scheduled = self.schedule and self.schedule.max_replicas
            return step.overruled(spec.max_replicas, Rule.SCHEDULE if scheduled else Rule.MAX)
        least, rule = self._floor(state)
        # At the floor, the floor is the reason, whichever hold also applies.
        if step.replicas < least or step.needed < step.replicas == least:
            return step.overruled(least, rule)
        return step.overruled(0, Rule.ASLEEP) if spec.activation and step.replicas == 0 else step

    def _granted(self, step: Recommendation, state: ScaleState) -> Recommendation:
        """With activation the last pod goes as it does for sleep, once its work is done."""
        if state.grant is None or state.grant.most is None or step.replicas <= state.grant.most:
            return step
        last = min(1, state.current) if self.spec.activation else 0
        return step.overruled(max(state.grant.most, last), Rule.CAPACITY_POOL)

    def _within(self, step: Recommendation, state: ScaleState, bounds: Bounds) -> Recommendation | None:
        """None if they leave the count to the usual rules."""
        if bounds.is_zero:
            # The last pod goes as it does for sleep. Without the activators, nothing shows when its work is done.
            return step.overruled(min(1, state.current) if state.wakeable else state.current, Rule.REVISION_SET)
        if bounds.most is not None and step.replicas >= bounds.most:
            return step.overruled(min(bounds.most, self.spec.max_replicas), Rule.REVISION_SET)
        if bounds.least and step.replicas <= bounds.least:
            return step.overruled(min(bounds.least, self.spec.max_replicas), Rule.REVISION_SET)
        return None

    def _min_replicas(self, state: ScaleState) -> int:
        return 0 if state.bounds else self.spec.min_replicas

    def _off_by_schedule(self, step: Recommendation, state: ScaleState) -> Recommendation:
        """With activation the last pod goes as it does for sleep, once its work is done. Nothing grows meanwhile."""
        if self.spec.activation and state.wakeable and state.current:
            return step.overruled(min(max(1, step.replicas), state.current), Rule.DRAINING)
        return step.overruled(0, Rule.SCHEDULE)

    def _floor(self, state: ScaleState) -> tuple[int, Rule]:
        if self._min_replicas(state):
            return self.spec.min_replicas, Rule.SCHEDULE if self.schedule and self.schedule.min_replicas else Rule.MIN
        if not (self.spec.can_wake and state.wakeable):
            return 1, Rule.NO_WAKER
        return min(1, state.current) if self.spec.activation else 0, Rule.AWAKE

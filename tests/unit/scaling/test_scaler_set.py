"""Whole decisions, as stories in explicit time."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.specs import external_source, pod_source, spec
from upswell.scaling.explanation import explain
from upswell.scaling.recommendation import Rule
from upswell.scaling.scaler_set import ScalerSet, ScaleState

both_strategies = pytest.mark.parametrize("strategy", ["KPA", "APA"])


class ScalerHarness:
    """A sample a second, and a decision on even seconds. Pods are ready at once, unless `ready` is set."""

    def __init__(self, *sources, replicas=1, ready=None, **fields):
        self.sources, self.fields = sources, fields
        self.scaler_set = ScalerSet(spec(*sources, **fields))
        self.replicas, self.ready, self.now, self.counts = replicas, ready, -1, []

    @property
    def scaler(self):
        return next(iter(self.scaler_set.scalers.values()))

    def edit(self, *sources, **fields):
        self.sources, self.fields = sources or self.sources, self.fields | fields
        self.scaler_set.configure(spec(*self.sources, **self.fields))

    def run(self, seconds, *totals, partial=False, lost_readiness_at=None):
        for _ in range(seconds):
            self.now += 1
            for scaler, total in zip(self.scaler_set.scalers.values(), totals, strict=True):
                scaler.record(total, now=self.now, partial=partial)
            if self.now % 2 == 0:
                ready = self.replicas if self.ready is None else self.ready
                fleet = ScaleState(current=self.replicas, ready=ready, lost_readiness_at=lost_readiness_at)
                self.decision = self.scaler_set.decide(fleet, now=self.now)
                self.replicas = self.decision.replicas
                self.counts.append(self.replicas)
        return self.replicas


def test_two_autoscalers_settle_apart():
    quiet, busy = ScalerHarness(), ScalerHarness()
    for _ in range(100):
        quiet.run(1, 10), busy.run(1, 80)
    assert (quiet.replicas, busy.replicas) == (1, 8)


def test_each_autoscaler_averages_over_its_own_window():
    short, long = ScalerHarness(observeWindowSeconds=30), ScalerHarness(observeWindowSeconds=120)
    for harness in short, long:
        harness.run(60, 10)
        harness.run(60, 70)
    assert (short.scaler.stable, long.scaler.stable) == (70, 40)
    long.edit(observeWindowSeconds=90)
    assert (short.scaler.stable, long.scaler.stable) == (70, 50)
    long.edit(observeWindowSeconds=3600)
    assert long.scaler.stable == 50


def test_one_name_with_other_labels_port_or_type_is_another_metric():
    sources = pod_source(), pod_source('load{model="a"}'), pod_source(port=9000), external_source()
    harness = ScalerHarness(*sources)
    assert harness.run(1, 10, 20, 70, 30) == 7
    harness.edit(*sources[::-1], pod_source("other"))
    assert [scaler.stable for scaler in harness.scaler_set.scalers.values()] == [30, 70, 20, 10, None]


@both_strategies
@pytest.mark.parametrize(("delay", "held_for"), [("0s", 60), ("5m", 300)])
def test_a_fresh_scaler_shrinks_nothing_for_a_window_or_the_delay(strategy, delay, held_for):
    harness = ScalerHarness(replicas=8, ready=1, scalingStrategy=strategy, behavior={"scaleDownDelay": delay})
    assert harness.run(held_for, 0) == 8
    assert (harness.decision.step.rule, harness.decision.step.until) == (Rule.WARM_UP, held_for)
    assert harness.run(4, 0) == 1


def test_an_idle_target_shrinks_after_the_window_plus_the_delay():
    harness = ScalerHarness(behavior={"scaleDownDelay": "3m"})
    harness.run(400, 20)
    assert harness.run(200, 0) == 2
    assert (harness.decision.step.rule, harness.decision.step.until) == (
        Rule.DOWN_DELAY,
        608,
    )  # 30 s to halve, then 3m.
    assert harness.run(8, 0) == 2
    assert harness.run(1, 0) == 1


def test_the_highest_count_of_the_delay_stands_until_it_is_that_old():
    harness = ScalerHarness(replicas=8, observeWindowSeconds=1, behavior={"scaleDownDelay": "300s"})
    harness.run(401, 80)
    assert harness.run(299, 40) == 8
    assert harness.run(1, 40) == 4


def test_a_spike_shorter_than_the_up_delay_adds_nothing_though_panic_remembers_it():
    harness = ScalerHarness(
        replicas=4, observeWindowSeconds=20, behavior={"scaleUpDelay": "30s", "scaleDownDelay": "5m"}
    )
    harness.run(100, 40)
    harness.run(8, 400)
    harness.run(100, 40)
    assert set(harness.counts) == {4}
    assert harness.run(32, 400) == 40


def test_leaving_zero_does_not_wait_for_the_up_delay():
    assert ScalerHarness(external_source(), replicas=0, minReplicas=0, behavior={"scaleUpDelay": "1m"}).run(1, 30) == 3


def test_a_gap_is_bridged_with_the_last_total():
    harness = ScalerHarness()
    harness.run(10, 50)
    harness.run(20, None)
    harness.run(1, 50)
    assert harness.scaler.stable == 50


def test_a_gap_longer_than_the_window_neither_revives_a_spike_nor_shrinks():
    harness = ScalerHarness(replicas=4, scalingStrategy="APA")
    harness.run(200, 40)
    harness.run(1, 100)
    harness.run(100, None)
    harness.run(50, 0)
    assert set(harness.counts) == {4}
    assert harness.run(30, 0) == 1


@both_strategies
@pytest.mark.parametrize("reading", [None, math.nan, math.inf, -1, 1e308])
@pytest.mark.parametrize("averaging", ["Linear", "Exponential"])
def test_a_bad_reading_is_no_reading(strategy, reading, averaging):
    harness = ScalerHarness(replicas=4, scalingStrategy=strategy, behavior={"averaging": averaging})
    harness.run(100, 39)
    harness.run(200, reading)
    assert set(harness.counts) == {4}
    assert (
        explain(harness.decision, harness.scaler_set) == "no metric has a reading; holding 4 while readings are missing"
    )


def test_a_blind_source_lets_the_count_rise_only():
    harness = ScalerHarness(pod_source(), external_source(), replicas=4)
    assert harness.run(200, 20, None) == 4
    assert harness.run(10, 80, None) == 8


@both_strategies
def test_partial_totals_leave_no_dip_behind(strategy):
    harness = ScalerHarness(replicas=8, scalingStrategy=strategy)
    harness.run(100, 80)
    harness.run(60, 8, partial=True)
    harness.run(60, 80)
    assert set(harness.counts) == {8}


def test_raising_the_maximum_does_not_spend_an_old_peak():
    harness = ScalerHarness(maxReplicas=10)
    harness.run(30, 5000)
    harness.run(300, 200)
    harness.edit(maxReplicas=200)
    assert harness.run(2, 200) == 20


def test_time_without_decisions_does_not_use_up_the_down_delay():
    harness = ScalerHarness(replicas=8, behavior={"scaleDownDelay": "5m"})
    harness.run(400, 80)
    for harness.now in range(400, 710):
        harness.scaler.record(80 if harness.now < 660 else 0, now=harness.now)
    assert harness.run(200, 0) == 8


def test_growing_an_exponential_window_does_not_dilute_it():
    harness = ScalerHarness(replicas=20, observeWindowSeconds=6, behavior={"averaging": "Exponential"})
    harness.run(100, 200)
    harness.edit(observeWindowSeconds=60)
    harness.run(100, 200)
    assert set(harness.counts) == {20}


def test_with_activation_the_last_pod_stays_and_old_load_wakes_nothing():
    harness = ScalerHarness(replicas=4, minReplicas=0, activation={"service": "chat"})
    assert (harness.run(200, 0), harness.decision.step.rule) == (1, Rule.AWAKE)
    assert harness.scaler_set.permits_sleep(now=harness.now)
    harness.replicas = 0
    assert (harness.run(2, 50), harness.decision.step.rule) == (0, Rule.ASLEEP)


@pytest.mark.parametrize(
    ("seconds", "external", "permitted"), [(59, 0, False), (61, 0, True), (61, 1, False), (61, None, False)]
)
def test_sleep_waits_for_the_warm_up_and_for_external_sources(seconds, external, permitted):
    harness = ScalerHarness(pod_source(), external_source(), minReplicas=0, activation={"service": "chat"})
    harness.run(seconds, 5, external)
    assert harness.scaler_set.permits_sleep(now=harness.now) == permitted


def test_a_total_from_too_few_pods_lets_the_count_rise_only():
    harness = ScalerHarness(replicas=4)
    assert harness.run(200, 0, partial=True) == 4
    assert harness.run(10, 90, partial=True) == 9


def test_lost_readiness_holds_for_one_window():
    harness = ScalerHarness(replicas=4)
    harness.run(100, 40)
    assert harness.run(60, 0, lost_readiness_at=100) == 4
    assert harness.run(4, 0, lost_readiness_at=100) == 1


def test_a_second_sample_in_one_second_is_not_added():
    harness = ScalerHarness()
    harness.run(1, 10)
    harness.scaler.record(10, now=0.9)
    assert harness.scaler.stable == 10


def test_the_up_rate_never_takes_away_pods_that_are_starting():
    assert ScalerHarness(replicas=10, ready=2, scalingStrategy="APA").run(200, 200) == 10


def test_pods_that_are_starting_do_not_compound_growth():
    assert ScalerHarness(replicas=2, ready=2, scalingStrategy="APA").run(200, 200) == 4


@both_strategies
def test_the_surge_pods_of_a_rollout_are_not_kept(strategy):
    assert ScalerHarness(replicas=4, ready=5, scalingStrategy=strategy).run(200, 40) == 4


def test_binary_rounding_costs_no_pod():
    assert ScalerHarness(pod_source(target=0.7), replicas=3).run(100, 2.1) == 3


def test_a_tolerated_excess_does_not_panic_a_single_pod():
    assert ScalerHarness(behavior={"scaleUpTolerance": 0.1}).run(100, 10.5) == 1


def test_a_corrected_target_applies_at_once_even_in_panic():
    harness = ScalerHarness(pod_source(target=1), ready=1)
    assert harness.run(100, 80) == 80
    harness.edit(pod_source(target=10))
    assert harness.run(2, 80) == 8


def test_bounds_beat_every_hold():
    assert ScalerHarness(replicas=9, maxReplicas=5).run(1, None) == 5
    assert ScalerHarness(replicas=1, minReplicas=3).run(1, None) == 3


def test_only_the_sample_that_crosses_the_panic_threshold_is_urgent():
    scaler, urgent = ScalerHarness().scaler, []
    for now, total in enumerate([18] * 10 + [180] * 3):
        scaler.record(total, now=now)
        urgent.append(scaler.is_urgent(current=2, ready=2))
    assert urgent == [False] * 10 + [True, False, False]


@both_strategies
def test_load_on_a_target_at_zero_is_urgent(strategy):
    scaler = ScalerHarness(scalingStrategy=strategy).scaler
    scaler.record(0.1, now=0)
    assert scaler.is_urgent(current=0, ready=0)


@both_strategies
@given(st.lists(st.tuples(st.none() | st.integers(0, 500), st.integers(0, 30)), max_size=80))
def test_counts_stay_in_bounds_and_move_only_towards_the_load(strategy, seconds):
    harness = ScalerHarness(replicas=5, minReplicas=2, maxReplicas=20, observeWindowSeconds=6, scalingStrategy=strategy)
    for total, harness.ready in seconds:
        before, after = harness.replicas, harness.run(1, total)
        assert 2 <= after <= 20
        if after < before:
            assert total is not None
            assert after * 10 >= harness.scaler.stable
        assert explain(harness.decision, harness.scaler_set)


def switched_off(harness):
    written = spec(*harness.sources, **harness.fields, schedules=[OFF])
    harness.scaler_set.configure(written, written.schedules[0])


OFF = {"name": "closed", "startTime": "20:00", "endTime": "06:00", "maxReplicas": 0}


@both_strategies
@pytest.mark.parametrize("load", [0, 500, None])
def test_a_schedule_switches_the_target_off_whatever_the_load_and_the_fallback(strategy, load):
    harness = ScalerHarness(
        replicas=3, minReplicas=2, scalingStrategy=strategy, fallback={"replicas": 3, "after": "0s"}
    )
    switched_off(harness)
    harness.run(30, load)
    assert set(harness.counts) == {0}
    assert explain(harness.decision, harness.scaler_set) == "switched off by the schedule closed (20:00 to 06:00 UTC)"
    harness.edit()
    assert harness.run(2, 0) >= 2


def test_with_activation_a_target_that_is_to_be_switched_off_keeps_its_working_pods_and_gets_no_more():
    harness = ScalerHarness(replicas=3, activation={"service": "chat"}, observeWindowSeconds=4)
    switched_off(harness)
    assert (harness.run(10, 500), harness.run(30, 0)) == (3, 1)
    assert harness.scaler_set.decide(ScaleState(current=1, ready=1, wakeable=False), now=harness.now).replicas == 0
    harness.replicas = 0
    assert harness.run(10, 500) == 0

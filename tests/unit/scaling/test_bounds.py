"""Schedules and fallback, and the bounds that a RevisionSet or a pool sets."""

import pytest

from support.specs import external_source, pod_source, spec
from upswell.scaling.explanation import explain
from upswell.scaling.recommendation import Bounds, Rule
from upswell.scaling.scaler_set import ScalerSet, ScaleState

FALLBACK = {"replicas": 5, "after": "30s"}


def run(revision, seconds, *totals, replicas):
    for now in seconds:
        for scaler, total in zip(revision.scalers.values(), totals, strict=True):
            scaler.record(total, now=now)
        decision = revision.decide(ScaleState(current=replicas, ready=replicas), now=now)
        replicas = decision.replicas
    return decision


def test_fallback_is_a_floor_once_a_metric_has_been_blind_for_long_enough():
    revision = ScalerSet(spec(pod_source(), external_source(), fallback=FALLBACK, observeWindowSeconds=4))
    assert run(revision, range(10), 20, 10, replicas=2).replicas == 2
    assert run(revision, range(10, 40), 20, None, replicas=2).replicas == 2
    floor = run(revision, [40], 20, None, replicas=2)
    assert (floor.replicas, floor.step.rule) == (5, Rule.FALLBACK)
    assert run(revision, range(41, 50), 80, None, replicas=5).replicas == 8
    assert run(revision, range(50, 90), 20, None, replicas=8).replicas == 8
    assert run(revision, range(90, 120), 20, 10, replicas=8).replicas == 2


def test_one_reading_starts_the_wait_again():
    revision = ScalerSet(spec(fallback=FALLBACK))
    for seconds, total in (range(25), None), ([25], 10), (range(26, 55), None):
        assert run(revision, seconds, total, replicas=1).replicas == 1


def test_a_sleepers_own_metrics_do_not_wake_it_through_fallback():
    revision = ScalerSet(spec(minReplicas=0, fallback=FALLBACK, activation={"service": "chat"}))
    assert run(revision, range(60), None, replicas=0).replicas == 0


def test_a_schedules_bounds_apply_at_once_and_keep_the_windows():
    night = {"name": "night", "startTime": "00:00", "endTime": "06:00", "minReplicas": 0, "maxReplicas": 2}
    scheduled = spec(external_source(), maxReplicas=10, schedules=[night], fallback=FALLBACK, observeWindowSeconds=4)
    revision = ScalerSet(scheduled)
    assert run(revision, range(10), 60, replicas=6).replicas == 6

    revision.configure(scheduled, scheduled.schedule_at(0))
    capped = run(revision, [10], 60, replicas=6)
    assert explain(capped, revision).endswith("needs 6 pods; the schedule night sets a bound of 2")
    assert run(revision, range(11, 60), None, replicas=2).replicas == 2
    assert run(revision, range(60, 380), 0, replicas=2).replicas == 0

    revision.configure(scheduled, scheduled.schedule_at(6 * 3600))
    assert run(revision, [380], 0, replicas=0).step.rule is Rule.MIN


def test_the_wait_for_the_first_reading_is_no_cause_for_fallback():
    revision = ScalerSet(spec(fallback=FALLBACK | {"after": "0s"}))
    assert [run(revision, seconds, None, replicas=1).replicas for seconds in (range(10), [10])] == [1, 5]


@pytest.mark.parametrize(
    ("state", "replicas", "wanted", "rule"),
    [
        ({"bounds": Bounds(6, 6, "")}, 6, 6, Rule.REVISION_SET),
        ({"bounds": Bounds(1, 1, "")}, 1, 1, Rule.REVISION_SET),
        ({"bounds": Bounds(0, 0, "")}, 1, 1, Rule.REVISION_SET),
        ({"bounds": Bounds(0, 0, ""), "wakeable": False}, 4, 4, Rule.REVISION_SET),
        ({"bounds": Bounds(0, 0, ""), "wakeable": False, "current": 0}, 0, 0, Rule.REVISION_SET),
        ({"grant": Bounds(0, 9, "")}, 4, 4, Rule.LOAD),
        ({"grant": Bounds(0, 2, "")}, 2, 4, Rule.CAPACITY_POOL),
        ({"grant": Bounds(0, 0, "")}, 1, 4, Rule.CAPACITY_POOL),
        ({"bounds": Bounds(6, 6, ""), "grant": Bounds(0, 5, "")}, 5, 6, Rule.CAPACITY_POOL),
    ],
)
def test_a_revision_set_and_then_a_pool_bound_the_count_and_leave_the_last_pod_to_sleep(state, replicas, wanted, rule):
    revision = ScalerSet(spec(minReplicas=2, activation={"service": "chat"}))
    run(revision, range(200), 40, replicas=4)
    decision = revision.decide(ScaleState(**{"current": 4, "ready": 4} | state), now=199)
    assert (decision.replicas, decision.wanted, decision.step.rule) == (replicas, wanted, rule)


def test_only_the_pods_that_the_load_fills_are_needed_unless_it_cannot_be_read():
    revision = ScalerSet(spec(behavior={"scaleDownDelay": "5m"}))
    run(revision, range(100), 80, replicas=8)
    run(revision, range(100, 106), 20, replicas=8)
    assert revision.needed_now(8, current=8, now=105) == 8
    wanted = run(revision, range(106, 170), 20, replicas=8).wanted
    assert (wanted, *(revision.needed_now(wanted, current=8, now=now) for now in (169, 180))) == (8, 2, 8)


def test_no_pod_is_spare_until_the_stable_window_is_full():
    scalers = ScalerSet(spec(behavior={"scaleDownDelay": "5m"}))
    run(scalers, range(30), 20, replicas=8)
    assert scalers.needed_now(8, current=8, now=29) == 8
    run(scalers, range(30, 62), 20, replicas=8)
    assert scalers.needed_now(8, current=8, now=61) == 2


@pytest.mark.parametrize(
    ("total", "most", "state", "wanted"),
    [
        (0, 1, {"current": 1}, 2),
        (0, 1, {"current": 2}, 2),
        (30, 9, {"current": 2}, 4),
        (0, 9, {"current": 1, "grant": Bounds(0, 1, "")}, 1),
        (0, 9, {"current": 1, "bounds": Bounds(0, 0, "")}, 1),
    ],
)
def test_a_pod_that_is_to_be_replaced_gets_another_beside_it_unless_a_pool_forbids_that(total, most, state, wanted):
    revision = ScalerSet(spec(minReplicas=0, maxReplicas=most, activation={"service": "chat"}))
    run(revision, range(70), total, replicas=1)
    assert revision.decide(ScaleState(ready=1, replacing=1, **state), now=69).replicas == wanted

import pytest

from upswell.control.autoscaler.status_limiter import Staleness, StatusLimiter


def status(stable=100, replicas=10):
    return {
        "desiredScale": replicas,
        "load": f"{stable}/10",
        "metrics": [{"target": 10, "stable": stable, "panic": stable}],
    }


def allows(new, after):
    return StatusLimiter(now=0).allows("uid", status(), new, written_at=0, now=after)


def test_a_new_count_is_written_at_once_and_an_unchanged_status_never():
    assert allows(status(replicas=11), after=0)
    assert not allows(status(), after=86400)


def test_the_smaller_the_drift_the_longer_it_waits():
    assert [allows(status(150), after) for after in (2, 4)] == [False, True]
    assert [allows(status(101), after) for after in (4, 16)] == [False, True]


def writes_of_a_thousand(seconds, status_of):
    """Each asks every 2 s, always in the same order. Returns when who wrote."""
    pace, written, writes = StatusLimiter(now=0), {}, []
    for tick in range(500 * seconds):
        now, uid = tick / 500, str(tick % 1000)
        at, old = written.get(uid, (-60, status()))
        if pace.allows(uid, old, new := status_of(uid, now), written_at=at, now=now):
            written[uid] = now, new
            writes.append((now, uid))
    return writes


def test_a_thousand_drifting_autoscalers_take_turns_at_under_one_write_a_second():
    writers = [uid for _, uid in writes_of_a_thousand(200, lambda _, now: status(150 + now))]
    assert 150 < len(writers) < 200
    assert len(set(writers)) == len(writers)


def test_a_change_of_rule_goes_before_the_figures():
    def status_of(uid, now):
        return status(150) | ({"hold": {"reason": "ScaleDownDelay"}} if uid == "900" and now > 20 else {})

    assert "900" in [uid for _, uid in writes_of_a_thousand(26, status_of)]


def test_rules_that_keep_changing_leave_turns_for_the_figures():
    def status_of(uid, now):
        return status(150 + now) | ({} if uid == "900" else {"hold": {"reason": f"Rule{now // 4}"}})

    assert sum(uid == "900" for _, uid in writes_of_a_thousand(60, status_of)) >= 2


def test_those_that_stop_asking_lose_their_place():
    writes = writes_of_a_thousand(20, lambda uid, now: status(150 if now < 10 or uid == "900" else 100))
    assert "900" in [uid for _, uid in writes]


def test_asking_whether_to_wait_keeps_a_place_until_its_turn():
    pace = StatusLimiter(now=0)
    assert pace.must_wait("last", now=0) is None
    while pace.allows("last", status(), status(150), written_at=-60, now=0):
        pass
    assert [pace.must_wait("last", now=now) for now in (1, 2)] == [True, False]
    assert not pace.allows("later", status(), status(150), written_at=-60, now=2)
    assert pace.allows("last", status(), status(150), written_at=-60, now=2)


@pytest.mark.parametrize(("rule", "is_written"), [("ScaleDownDelay", True), ("StartUpHold", False)])
def test_a_new_end_of_a_hold_is_written_unless_it_moves_with_every_reading(rule, is_written):
    old, new = (status() | {"hold": {"reason": rule, "until": f"2026-01-01T00:0{minute}:00Z"}} for minute in (1, 2))
    assert StatusLimiter(now=0).allows("chat", old, new, written_at=-5, now=0) is is_written


@pytest.mark.parametrize(
    ("load_at", "overdue_at"),
    [(lambda now: 12 + min(now, 60) / 10, 58), (lambda now: 12.9, None), (lambda now: 12 + 3 * (now % 40 < 30), None)],
    ids=["a move", "a small move", "chance"],
)
def test_only_a_load_that_stays_away_from_its_status_is_overdue(load_at, overdue_at):
    staleness, written = Staleness(), {"metrics": [{"stable": 12, "target": 10}]}
    overdue = (now for now in range(300) if staleness.is_overdue(written, written, [load_at(now)], now=now))
    assert next(overdue, None) == overdue_at


def test_while_many_writes_are_under_way_only_a_new_count_or_spec_is_written():
    limiter, old = StatusLimiter(now=0), {"actualScale": 2, "observedGeneration": 1}
    changes = {"conditions": []}, {"actualScale": 3}, {"observedGeneration": 2}
    assert not any(limiter.is_congested(old, old | change) for change in changes)
    limiter.in_flight = 100
    assert [limiter.is_congested(old, old | change) for change in changes] == [True, False, False]

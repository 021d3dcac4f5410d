"""A Scaler that is saved, and restored in a process with another clock."""

import random

import msgspec
import pytest

from support import specs
from upswell.api.autoscaler import parse_autoscaler
from upswell.scaling import history
from upswell.scaling.flow import Flow
from upswell.scaling.scaler_set import ScalerSet

SOURCES = {"gauge": specs.pod_source(), "engine": {"metricSourceType": "engine"}}
BEHAVIOR = {"scaleUpDelay": "4s", "scaleDownDelay": "20s"}


def new_scaler(strategy, source="gauge", **spec):
    parsed = parse_autoscaler(specs.autoscaler(SOURCES[source], scalingStrategy=strategy, **spec))
    assert parsed.spec, parsed.errors
    return next(iter(ScalerSet(parsed.spec).scalers.values()))


def sent(scaler):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(history.save(scaler)))


def step(scaler, load, pods, now):
    running = min(load, 8 * pods)
    each = [(running / pods, (load - running) / pods)] * pods
    flow = Flow(running=running, waiting=load - running, finished=running / 4, pods=each, engine="vllm")
    scaler.record(load, now=now, flow=flow, ready=pods)
    return scaler.recommend(current=pods, ready=pods, now=now, startup=12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("strategy", ["KPA", "APA", "Adaptive"])
def test_a_restored_scaler_decides_as_the_original_would_have(strategy, source, seed):
    dice, spec = random.Random(seed), {"behavior": BEHAVIOR} if seed % 2 else {}
    original, moved = new_scaler(strategy, source, **spec), new_scaler(strategy, source, **spec)
    load, pods, ahead = 10, 2, 0
    for now in (100_000.5 + second for second in range(400)):
        if dice.random() < 0.03:
            saved, moved, by = sent(moved), new_scaler(strategy, source, **spec), 10 * dice.randint(-999, 999)
            history.restore(moved, saved, clock_ahead_by=by)
            ahead += by
        load = dice.choice([0, 3, 20, 90]) if dice.random() < 0.04 else load
        expected, got = step(original, load, pods, now), step(moved, load, pods, now + ahead)
        assert (got.replicas, got.rule) == (expected.replicas, expected.rule)
        assert (got.until and got.until - ahead) == pytest.approx(expected.until, abs=1e-6) or not expected.until
        assert (moved.stable, moved.settings) == (pytest.approx(original.stable), original.settings)
        pods = max(1, min(expected.replicas, 30)) if dice.random() < 0.2 else pods


def test_no_warm_up_follows():
    original, moved = new_scaler("APA"), new_scaler("APA")
    for second in range(100):
        step(original, 10, 8, second)
    history.restore(moved, sent(original), clock_ahead_by=1001)
    assert step(moved, 10, 8, 1102).replicas < step(new_scaler("APA"), 10, 8, 1102).replicas == 8


def with_a_new_field(saved):
    saved["strategy"][2]["added"] = 1
    return saved


@pytest.mark.parametrize("spoil", [with_a_new_field, lambda _: None, lambda it: it | {"slots": ["os.system", [], {}]}])
def test_the_state_of_another_release_is_refused_whole(spoil):
    original, moved = new_scaler("KPA"), new_scaler("KPA")
    step(original, 10, 1, 0)
    with pytest.raises(history.HistoryError):
        history.restore(moved, spoil(sent(original)), clock_ahead_by=0)
    assert moved.stable is None


def test_the_state_of_another_strategy_is_refused():
    with pytest.raises(history.HistoryError):
        history.restore(new_scaler("APA"), sent(new_scaler("KPA")), clock_ahead_by=0)

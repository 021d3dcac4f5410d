"""A status at rest is seldom built, yet whatever matters is written at the next decision. The clock is the test's."""

import time
from types import SimpleNamespace

import pytest

from support.specs import autoscaler
from upswell.api.autoscaler import parse_autoscaler
from upswell.cache.autoscalers import Autoscaler
from upswell.control.autoscaler import status, status_writer
from upswell.control.autoscaler.status_limiter import StatusLimiter
from upswell.control.recorder import Recorder
from upswell.kube.client import Unreachable
from upswell.kube.informer import Identity
from upswell.kube.resources import AUTOSCALERS
from upswell.runtime import conditions
from upswell.runtime.conditions import Condition
from upswell.runtime.events import EventRecorder
from upswell.scaling.explanation import explain
from upswell.scaling.scaler_set import ScalerSet, ScaleState


class Rig:
    def __init__(self):
        self.now, self.load, self.ready, self.reading, self.error = 0, 15, 2, conditions.METRICS_READ, None
        self.autoscaler = Autoscaler(AUTOSCALERS, Identity("ns", "a", "1"), "", 1, parse_autoscaler(autoscaler()), {})
        self.scalers = ScalerSet(self.autoscaler.parsed.spec)
        recorder = Recorder(EventRecorder(None))
        self.writer = status_writer.StatusWriter(self.autoscaler, self, recorder, StatusLimiter(now=0), lambda it: it)

    async def replace_status(self, resource, identity, status):
        if self.error:
            raise self.error
        self.autoscaler.stored_status = status
        return {"status": status}

    async def decide(self):
        """Returns the stored status."""
        self.now += 2
        for scaler in self.scalers.scalers.values():
            scaler.record(self.load, now=self.now)
        decision = self.scalers.decide(ScaleState(current=2, ready=self.ready), now=self.now)
        outcome = status.Outcome(conditions.ABLE, self.reading, decision, explain(decision, self.scalers), 2)
        await self.writer.publish(outcome, self.scalers)
        return self.autoscaler.stored_status


@pytest.fixture
async def rig(monkeypatch):
    rig = Rig()
    for module in status_writer, status:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: rig.now, time=time.time))
    while rig.now < 120:
        await rig.decide()
    return rig


async def test_at_rest_most_decisions_build_no_status(rig):
    built = []
    for _ in range(20):
        await rig.decide()
        built.append(rig.writer.latest)
    assert len(set(map(id, built))) <= 5


async def test_a_change_of_figures_is_written(rig):
    rig.load = 19
    assert (await rig.decide())["metrics"][0]["stable"] > 15


async def test_a_change_of_ready_pods_is_written_and_a_failed_write_is_repeated(rig):
    rig.ready, rig.error = 3, Unreachable("no answer")
    with pytest.raises(Unreachable):
        await rig.decide()
    rig.error = None
    assert (await rig.decide())["readyPods"] == 3


async def test_a_change_of_condition_is_written(rig):
    rig.reading = Condition(False, "ScrapeFailed", "connection refused")
    assert conditions.condition_of(await rig.decide(), conditions.READY)["reason"] == "ScrapeFailed"


async def test_an_edit_is_written(rig):
    rig.autoscaler.parsed = parse_autoscaler(autoscaler(maxReplicas=7))
    assert (await rig.decide())["effectiveSpec"]["maxReplicas"] == 7


async def test_a_status_that_someone_erased_is_restored(rig):
    rig.autoscaler.stored_status = {}
    assert (await rig.decide())["desiredScale"] == 2

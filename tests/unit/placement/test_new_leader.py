"""A new leader creates no pod before it knows what the last one bound."""

import asyncio
from types import SimpleNamespace

import pytest

from support.placement import objects as o
from support.placement.models import model, stored
from upswell.control.scheduler import creator
from upswell.control.scheduler.cache import SchedulerCache
from upswell.control.sharding.lock import Lock
from upswell.kube.fence import Fence
from upswell.placement.verdicts import Fit

FIRST_POD = o.pod("first", {"cpu": "3"})


class SlowList:
    """The last leader has filled the node, and only the list tells of that."""

    def __init__(self):
        self.may_answer = asyncio.Event()

    async def get(self, *_, **__):
        await self.may_answer.wait()
        return {"metadata": {}, "items": [stored(o.pod("bound", {"cpu": "3"}, on="n1"))]}

    async def create(self, _, body, params=None):
        assert params == {"dryRun": "All"}, "a pod was created on a full node"
        return stored(body)


@pytest.mark.parametrize(("answers", "fit"), [(True, Fit.DOES_NOT_FIT), (False, Fit.CANNOT_TELL)])
async def test_a_first_pod_waits_for_the_list_but_not_for_ever(monkeypatch, answers, fit):
    monkeypatch.setattr(creator, "_TAKE_OVER_SECONDS", 60 if answers else 0)
    client, cluster = SlowList(), model(nodes=[o.node("n1")])
    watches = SimpleNamespace(subscribe=lambda *_, **__: SimpleNamespace(synced=True))
    cache = SchedulerCache(client, watches, cluster, (), on_expired=lambda _: None)
    pod_creator = creator.PodCreator(client, cache, Fence(is_open=True), Lock())
    taking_over = asyncio.create_task(cache.take_over())
    creation = asyncio.create_task(pod_creator.create("default", FIRST_POD, "n1"))
    await asyncio.sleep(0)
    if answers:
        client.may_answer.set()
    assert (await creation).verdict.fit is fit
    taking_over.cancel()

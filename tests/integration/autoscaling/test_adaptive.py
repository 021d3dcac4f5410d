"""Adaptive, from the metrics of pods that imitate vLLM."""

import pytest

from support.side_by_side import side_by_side
from support.specs import pod_source
from upswell.sandbox.load import Load

pytestmark = pytest.mark.usefixtures("operator")


@side_by_side
async def test_it_learns_the_start_up_time_and_reads_a_long_queue_as_a_small_load(tenant):
    (pod,) = await tenant.deploy(slots=4, **{"startup-seconds": 2})
    await tenant.limit_pods(1)
    async with Load(lambda: [f"http://{pod['status']['podIP']}:8000"], tokens=20) as load:
        # Each client waits for its answer, so requests come only as fast as the one pod serves them.
        load.set_concurrency(40)
        await tenant.autoscale(pod_source("num_requests_running", 4), scalingStrategy="Adaptive")
        status = await tenant.until(lambda it: it["actualScale"] > 1 and it["metrics"][0]["panicking"])
        learned = status["metrics"][0]["adaptive"]
        assert learned["basis"] == "Backlog"
        assert learned["startupSeconds"] >= 1
        assert "catching up with the queue" in status["message"]

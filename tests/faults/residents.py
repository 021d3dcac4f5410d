"""The workloads that stay for the whole run: some whose load never moves, and some that show decisions resume."""

import asyncio
import contextlib
import time

from faults.checks import RESUME_SECONDS
from faults.tenant import TARGET, bare_pod, workload
from support.cluster import eventually, is_ready
from support.specs import pod_source
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, PODS

STEADY_PODS = 4
STEADY_STRATEGIES = {"steady-kpa": "KPA", "steady-apa": "APA"}
_STEADY_LOAD = 0.95 * TARGET
_CANARIES = tuple(f"canary-{number}" for number in range(6))
"""So many that each replica is likely to have one."""


def _without_pods(body):
    """kube-controller-manager can take a minute to recover from an outage, and that is not what is timed."""
    body["spec"]["paused"] = True
    return body


class Residents:
    def __init__(self, tenant):
        self._tenant = tenant
        self._probes = 0

    async def move_in(self):
        tenant = self._tenant
        sources = {name: pod_source() for name in STEADY_STRATEGIES}
        sources["steady-external"] = tenant.external("steady-external", STEADY_PODS * _STEADY_LOAD)
        for name in sources:
            await tenant.create(DEPLOYMENTS, workload(name, STEADY_PODS, load=_STEADY_LOAD))

        async def all_are_ready():
            return sum(map(is_ready, await tenant.listed(PODS))) == STEADY_PODS * len(sources)

        await eventually(all_are_ready, 90, interval=0.25)
        for name, source in sources.items():
            strategy = STEADY_STRATEGIES.get(name, "KPA")
            await tenant.autoscale(name, source, 1, 8, needed=STEADY_PODS, scalingStrategy=strategy)
        for name in _CANARIES:
            await tenant.create(DEPLOYMENTS, _without_pods(workload(name)))
            await tenant.autoscale(name, tenant.external(name, TARGET), 1, 1000)

    async def probe(self):
        """The seconds until the old autoscalers follow their load, and a new one does, whose pod we must place."""
        tenant, began = self._tenant, time.monotonic()
        self._probes += 1
        name, wanted = f"probe-{self._probes}", self._probes + 1

        async def seconds_until(targets, count):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2 * RESUME_SECONDS):
                    for target in targets:
                        while await tenant.replicas(target) < count:  # noqa: ASYNC110
                            await asyncio.sleep(0.2)
                    return time.monotonic() - began
            return None

        tenant.totals |= dict.fromkeys(_CANARIES, wanted * TARGET)
        body = _without_pods(workload(name, load=5 * TARGET, ours=True))
        await tenant.create(DEPLOYMENTS, body)
        await tenant.create(PODS, bare_pod(body))
        await tenant.autoscale(name, pod_source(), 1, 2)
        old, new = await asyncio.gather(seconds_until(_CANARIES, wanted), seconds_until([name], 2))
        await tenant.delete(name, AUTOSCALERS, DEPLOYMENTS, PODS)
        return {"an old autoscaler's decision": old, "a new autoscaler's decision": new}

"""What the real operator needs for 1,500 PodAutoscalers under a moving load, as one replica and as three."""

import argparse
import asyncio
import functools
import itertools
import json
import random
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks import heavy_tenant
from benchmarks.page_pods import METRIC, NAMESPACE, cluster_of_page_pods
from benchmarks.scale_load import MovingLoad
from benchmarks.scale_replicas import Installation
from faults.rig import enter_private_network
from support.cluster import eventually
from support.placement.api import listed
from support.specs import autoscaler, pod_source
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, EVENTS, LEASES, SERVICES
from upswell.sandbox.programs import fetch
from upswell.sources.exposition import find_lines

PODS_EACH = 2
TARGETS = {"KPA": 10, "Adaptive": 14}
"""Adaptive's is a pod's slots, and includes the headroom."""
STEADY_SECONDS = 30
PROMETHEUS_SECONDS = 15
WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION")
SURGES = 20
HEAVY_SECONDS = 40
THROTTLE_PERIOD, THROTTLED_SECONDS = 0.1, 25


@dataclass
class Counts:
    """Totals since the start."""

    at: float
    cpu_seconds: float
    scrapes: Counter
    """By pod, as the pods count them."""
    samples: float
    delays: dict
    """Decisions, by the bound of their bucket."""
    writes: Counter
    """By resource."""


def series(page, name):
    return find_lines(page, name).series


class Bench:
    def __init__(self, sandbox, kube, pods, operator):
        self.sandbox, self.kube, self.pods, self.operator = sandbox, kube, pods, operator
        self.process = psutil.Process(operator.pid)
        self.surging, self.load = set(), MovingLoad(kube)
        pods.load = lambda app: self.load.reading(app) * (10 if app in self.surging else 1)

    async def deploy(self, names):
        await asyncio.gather(
            *(self.kube.create(DEPLOYMENTS.path(NAMESPACE), self.pods.deployment(name, PODS_EACH)) for name in names)
        )
        await eventually(lambda: all(len(self.pods.ready[name]) == PODS_EACH for name in names), 600, interval=1)

        async def controllers_are_done():
            deployments = await listed(self.kube, DEPLOYMENTS, NAMESPACE)
            return all(it["status"].get("availableReplicas") == PODS_EACH for it in deployments)

        await eventually(controllers_are_done, 600, interval=3)

    async def autoscale(self, names, strategy):
        source = pod_source(METRIC, TARGETS[strategy], port=self.pods.port)

        async def create(name):
            spec = {"maxReplicas": 4, "scalingStrategy": strategy}
            if name.endswith("0"):
                service = {"metadata": {"name": name}, "spec": {"ports": [{"port": 80, "targetPort": self.pods.port}]}}
                await self.kube.create(SERVICES.path(NAMESPACE), service)
                spec |= {"minReplicas": 0, "activation": {"service": name, "idleAfter": "1h"}}
            await self.kube.create(AUTOSCALERS.path(NAMESPACE), autoscaler(source, name=name, **spec))

        await asyncio.gather(*map(create, names))

    async def settle(self, count):
        """A new KPA over several pods starts in panic, and writes its status when that ends."""

        async def all_are_calm():
            page = await self.operator_page()
            panicking = [it.value for it in series(page, "upswell_panicking")]
            ready = sum(it.value for it in series(page, "upswell_autoscaler_ready"))
            return (ready, len(panicking), any(panicking)) == (count, count, False)

        async def all_have_said_so():
            autoscalers = await listed(self.kube, AUTOSCALERS, NAMESPACE)
            return not any(it["status"]["metrics"][0]["panicking"] for it in autoscalers)

        await eventually(all_are_calm, 300, interval=5)
        await eventually(all_have_said_so, 300, interval=3)
        await asyncio.sleep(3)

    async def await_last_event(self):
        """Each new pod and each new autoscaler gets an Event, and those are sent at a limited rate."""

        async def events():
            page = await self.kube.get(EVENTS.path(NAMESPACE), {"limit": "1"})
            return page["metadata"].get("remainingItemCount")

        async def none_is_new():
            before = await events()
            await asyncio.sleep(2)
            return await events() == before

        await eventually(none_is_new, 120)

    async def operator_page(self):
        async with aiohttp.request("GET", f"http://{self.operator.listen}/metrics", raise_for_status=True) as response:
            return await response.read()

    async def counts(self):
        """The writes are every client's but for Leases, as the API server counts them."""
        served = (await self.sandbox.control_plane.kubectl("get", "--raw", "/metrics")).encode()
        writes = Counter()
        for labels, count in ((it.labels, it.value) for it in series(served, "apiserver_request_total")):
            if labels["verb"] in WRITES and labels["resource"] != "leases":
                writes[labels["resource"]] += int(count)
        at, cpu_seconds, scrapes = time.monotonic(), sum(self.process.cpu_times()[:2]), self.pods.scrapes.copy()
        page = await self.operator_page()
        samples = sum(it.value for it in series(page, "upswell_samples_total"))
        delays = {float(it.labels["le"]): it.value for it in series(page, "upswell_decision_delay_seconds_bucket")}
        return Counts(at, cpu_seconds, scrapes, samples, delays, writes)

    async def measure(self, names, seconds):
        """Meanwhile the operator's own /metrics is read, as Prometheus would."""
        before, rss = await self.counts(), 0
        for second in range(1, seconds + 1):
            await asyncio.sleep(before.at + second - time.monotonic())
            rss = max(rss, self.process.memory_info().rss)
            if second % PROMETHEUS_SECONDS == 0 and second < seconds:
                await self.operator_page()
        after = await self.counts()
        elapsed = after.at - before.at
        scrapes = sum((after.scrapes - before.scrapes).values()) / PODS_EACH
        samples = min(scrapes, after.samples - before.samples)
        delays = {bound: count - before.delays[bound] for bound, count in after.delays.items()}
        decisions = max(delays.values())
        print(
            f"{len(names)} autoscalers: {samples / elapsed:.1f} samples, {decisions / elapsed:.1f} decisions a second"
        )
        figures = {
            "cpu_cores": round((after.cpu_seconds - before.cpu_seconds) / elapsed, 3),
            "rss_mb": round(rss / 1e6),
            "p99_decision_delay_s": min(bound for bound, count in delays.items() if count >= 0.99 * decisions),
            "missed_sample_fraction": round(max(0, 1 - samples / elapsed / len(names)), 4),
            "writes_per_s": round((after.writes - before.writes).total() / elapsed, 2),
        }
        print(f"{len(names)} autoscalers: {figures}; writes: {dict(after.writes - before.writes)}", flush=True)
        return figures

    async def under_a_moving_load(self, names, seconds):
        """The moves of the first `seconds` are followed until status shows them. The next `seconds` are measured."""
        async with self.load.moving(names):
            await asyncio.sleep(seconds)
            ages, figures = await asyncio.gather(self.load.status_ages(), self.measure(names, seconds))
        print(f"Status showed {len(ages)} moves after a median of {statistics.median(ages):.0f} s")
        return figures | {"status_age_s": round(max(ages))}

    async def throttle(self, cores):
        """As a container's CPU limit does: the process runs for part of each period, and stands still for the rest."""
        try:
            while True:
                self.operator.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(THROTTLE_PERIOD * (1 - cores))
                self.operator.process.send_signal(signal.SIGCONT)
                await asyncio.sleep(THROTTLE_PERIOD * cores)
        finally:
            self.operator.process.send_signal(signal.SIGCONT)

    async def overload(self, names, cores):
        print(f"Limited to {cores:.2f} cores, half of what it needs:")
        throttling = asyncio.create_task(self.throttle(cores))
        try:
            await self.measure(names, THROTTLED_SECONDS)
        finally:
            throttling.cancel()
        assert "short of CPU" in self.operator.log, "the operator did not say that it is overloaded"
        assert " scaled " not in self.operator.log, "a count changed under a steady load"

    async def seconds_to_grow(self, name, within=4):
        async def has_grown():
            return (await self.kube.get(DEPLOYMENTS.path(NAMESPACE, name, "scale")))["spec"]["replicas"] > PODS_EACH

        assert not await has_grown(), f"{name} grew under a steady load"
        await asyncio.sleep(random.uniform(0, within))
        self.surging.add(name)
        started = time.monotonic()
        await eventually(has_grown, 60, interval=0.2)
        return time.monotonic() - started

    async def longest_lease_gap(self, seconds):
        renewals, until = set(), time.monotonic() + seconds
        while time.monotonic() < until:
            lease = await self.kube.get(LEASES.path(NAMESPACE, "upswell-replica-0"))
            renewals.add(datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp())
            await asyncio.sleep(0.5)
        return max(later - earlier for earlier, later in itertools.pairwise([*sorted(renewals), time.time()]))

    async def beside_a_heavy_tenant(self, names):
        """The surges begin with the tenant's first round, when nothing is known of its pages, and go on from there."""

        async def surge(name, delay):
            await asyncio.sleep(delay)
            return await self.seconds_to_grow(name)

        await heavy_tenant.deploy(self.kube, self.pods)
        logged = len(self.operator.log)
        await heavy_tenant.autoscale(self.kube, self.pods)
        surges = (surge(name, (HEAVY_SECONDS - 10) * number / len(names)) for number, name in enumerate(names))
        gap, *waits = await asyncio.gather(self.longest_lease_gap(HEAVY_SECONDS), *surges)
        for name, condition in (await heavy_tenant.conditions(self.kube)).items():
            print(f"The heavy tenant's {name}: {condition['reason']}: {condition['message']}")
        log = self.operator.log[logged:]
        assert "no longer the leader" not in log, "the Lease was lost"
        assert "give it more CPU" not in log, "an autoscaler was told that the operator lacks CPU"
        peak_kb = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        return {
            "heavy_reaction_s": round(max(waits), 2),
            "heavy_lease_gap_s": round(gap, 1),
            "heavy_peak_rss_mb": round(int(peak_kb) * 1024 / 1e6),
        }


async def run(count, seconds, strategy, folder):
    names = [f"model-{number}" for number in range(count)]
    few, rest = names[: count // 10], names[count // 10 :]
    async with cluster_of_page_pods() as (sandbox, kube, pods), Installation(sandbox, kube, folder) as installation:
        operator = installation.operators[0]
        bench = Bench(sandbox, kube, pods, operator)
        await bench.deploy(few)
        await bench.autoscale(few, strategy)
        await bench.deploy(rest)
        await bench.settle(len(few))
        small = await bench.measure(few, min(seconds, PROMETHEUS_SECONDS))
        await bench.autoscale(rest, strategy)
        await bench.settle(count)
        await bench.await_last_event()
        steady = await bench.measure(names, min(seconds, STEADY_SECONDS))
        figures = await bench.under_a_moving_load(names, seconds) | {"steady_writes_per_s": steady["writes_per_s"]}
        await bench.overload(names, figures["cpu_cores"] / 2)
        await asyncio.sleep(5)
        async with bench.load.moving(names):
            at_once = functools.partial(bench.seconds_to_grow, within=0)
            figures |= await installation.as_three_replicas(count, seconds // 2, figures["cpu_cores"], at_once)
        print(figures, flush=True)
        surging = random.sample([name for name in names if name not in bench.surging], 2 * SURGES)
        waits = await asyncio.gather(*map(bench.seconds_to_grow, surging[:SURGES]))
        print(
            f"{SURGES} surges were acted on in a median of {statistics.median(waits):.2f} s, at most {max(waits):.2f} s"
        )
        figures |= await bench.beside_a_heavy_tenant(surging[SURGES:])
        print(*[line for line in operator.log.splitlines() if " WARNING " in line][:20], sep="\n")
        assert "Traceback" not in operator.log, operator.log
    return figures | {"growth": round(steady["cpu_cores"] / count / (small["cpu_cores"] / len(few)), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autoscalers", type=int, default=1500, help="growth compares these with a tenth of them")
    parser.add_argument("--seconds", type=int, default=60, help="how long to measure")
    parser.add_argument("--strategy", choices=TARGETS, default="KPA")
    options = parser.parse_args()
    if options.autoscalers < 3 * SURGES or options.seconds < 2:
        parser.error(f"it takes at least {3 * SURGES} autoscalers and 2 seconds")
    asyncio.run(fetch())  # While there is still a way out.
    enter_private_network()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(uvloop.run(run(options.autoscalers, options.seconds, options.strategy, Path(folder)))))


if __name__ == "__main__":
    main()

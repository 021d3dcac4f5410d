"""From a request for a service that sleeps or is on standby to its first byte, beside scaling its Deployment."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import defaultdict
from statistics import median, quantiles

import aiohttp

from support.cluster import deployment, eventually, fresh_namespace
from support.image import IMAGE, build_image
from upswell.kube.client import KubeClient
from upswell.kube.informer import Informer
from upswell.kube.resources import DEPLOYMENTS, ENDPOINT_SLICES, PODS, REPLICA_SETS
from upswell.sandbox.demo.sleep import web_server
from upswell.sandbox.folders import scratch_folder
from upswell.sandbox.real_nodes.bare_install import BareInstall
from upswell.sandbox.real_nodes.cluster import RealCluster
from upswell.sandbox.real_nodes.node import load_image
from waking.sleeper import Tenant
from waking.standby import BURSTABLE, GUARANTEED, HOOKS, StandbyWorkload, script, server

BASELINE, OURS, BEACON = "baseline", "ours", "beacon"
TOKENLESS_BASELINE, TOKENLESS_BEACON = "tokenless-baseline", "tokenless-beacon"
SLOW_BASELINE, SLOW_OURS = "slow-baseline", "slow-ours"
IDLE = BASELINE, OURS, BEACON, TOKENLESS_BASELINE, TOKENLESS_BEACON
OTHER_PODS = 200
SLOW_START = "sleep 5; "
PHASES = "podCreated", "addressKnown"


def cold_server(name):
    body = web_server(name, 0)
    pod = body["spec"]["template"]["spec"]
    if name.startswith("tokenless"):
        pod["automountServiceAccountToken"] = False
    if name.startswith("slow"):
        pod["containers"][0]["command"][-1] = SLOW_START + pod["containers"][0]["command"][-1]
    return body


class Bench:
    def __init__(self, install):
        self.tenant = Tenant(install, "default")
        self.kube, self.cluster = install.kube, install.cluster
        self.endpoint = asyncio.Future()
        self.timelines = defaultdict(list)

    async def set_up(self):
        for name in *IDLE, SLOW_BASELINE, SLOW_OURS:
            await self.kube.create(DEPLOYMENTS.path("default"), cold_server(name))
            await self.tenant.expose(name, selector=True, ports=[{"port": 80, "targetPort": 8000}])
            if BASELINE not in name:
                await self.tenant.activate(name, True, idleAfter="1h", ignorePaths=["/health"], beacon=BEACON in name)
                await self.tenant.asleep(name)
        labels = {"labelSelector": f"kubernetes.io/service-name in ({BASELINE},{TOKENLESS_BASELINE},{SLOW_BASELINE})"}
        watch = Informer(self.kube, ENDPOINT_SLICES, namespace="default", params=labels)
        watch.subscribe(self.see_endpoints, lambda _: None)
        return asyncio.create_task(watch.run())

    def see_endpoints(self, body):
        ready = [it["addresses"][0] for it in body.get("endpoints") or () if it["conditions"]["ready"]]
        if ready and not self.endpoint.done():
            self.endpoint.set_result(ready[0])

    async def first_byte(self, url):
        connector = aiohttp.TCPConnector(socket_factory=lambda _: self.cluster.socket())
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session, session.get(url):
            return time.monotonic()

    async def run(self, name, busy):
        await asyncio.sleep(random.uniform(0.2, 1.2))  # The kubelet's loops turn once a second.
        if busy:
            await self.ask_for_other_pods(busy)
        self.endpoint, started = asyncio.Future(), time.monotonic()
        if BASELINE in name:
            await self.tenant.resize(1, name)
            # Straight to the pod: the baseline is spared the wait for kube-proxy.
            answered = await self.first_byte(f"http://{await self.endpoint}:8000/")
        else:
            answered = await self.first_byte(f"http://{self.tenant.addresses[name]}/")
        await self.reset(name, busy)
        if BASELINE not in name and not busy:
            self.timelines[name].append(await self.tenant.last_wake(name))
        return answered - started

    async def ask_for_other_pods(self, deployments):
        """They fit no node, so that they keep the controller manager busy and not the kubelet."""
        size, nowhere = OTHER_PODS // deployments, {"absent": "label"}
        others = (deployment(f"other-{number}", size, nodeSelector=nowhere) for number in range(deployments))
        await asyncio.gather(*(self.kube.create(DEPLOYMENTS.path("kube-public"), body) for body in others))
        await eventually(lambda: self.other_pods(1), interval=0.02)

    async def other_pods(self, at_least):
        return len((await self.kube.get(PODS.path("kube-public"), {"limit": str(at_least)}))["items"]) >= at_least

    async def reset(self, name, busy):
        """Back to a quiet cluster with no pod."""
        await self.tenant.settled(name=name)
        await self.tenant.resize(0, name)
        if busy:
            await eventually(lambda: self.other_pods(OTHER_PODS), 60, interval=0.5)
            for resource in DEPLOYMENTS, REPLICA_SETS, PODS:
                await self.kube.delete(resource.path("kube-public"), timeout=60)

        async def is_empty():
            return not (await self.kube.get(PODS.path("default")))["items"] and not await self.other_pods(1)

        await eventually(is_empty, 60)
        if BASELINE not in name:
            await eventually(lambda: self.tenant.answers("/health", name))
        if busy:
            await asyncio.sleep(1.5)  # The controllers' rate limiters fill up again.

    async def medians(self, names, runs, busy):
        """`busy` is the number of Deployments over which the other pods are spread, or 0 for none."""
        times = {name: [] for name in names}
        for number in range(runs):
            for name in random.sample(names, len(names)):
                times[name].append(await self.run(name, busy))
            latest = ", ".join(f"{name} {seconds[-1]:.2f} s" for name, seconds in times.items())
            print(f"{f'busy with {busy}' if busy else 'idle'} {number + 1}/{runs}: {latest}", file=sys.stderr)
        return summarized(times)

    async def standby_medians(self, runs):
        """Each run waits until the kubelet has shrunk the pod. The hook and a warm request are timed too."""
        kinds = {
            "standby": {},
            "standby-guaranteed": {"resources": GUARANTEED},
            "standby-slow": {"start": SLOW_START},
            "standby-selector": {"selector": True},
            "standby-hooks": HOOKS,
        }

        async def create(tenant, name, resources=BURSTABLE, start="", **options):
            body = server(
                name, resources, hooks=start + script("suspend") + script("resume") + "echo hello > index.html"
            )
            return await StandbyWorkload(tenant, name).create(body, **options)

        times = defaultdict(list)
        async with fresh_namespace(self.kube) as namespace:
            tenant = Tenant(self.tenant.rig, namespace)
            resters = await asyncio.gather(*(create(tenant, name, **options) for name, options in kinds.items()))
            for _ in range(runs):
                for web in resters:
                    await web.rests(server="10m")
                for web in random.sample(resters, len(resters)):
                    await asyncio.sleep(random.uniform(0.1, 0.3))
                    url, started = f"http://{tenant.addresses[web.name]}/", time.monotonic()
                    times[web.name].append(await self.first_byte(url) - started)
                    if web.name == "standby-hooks":
                        hook = f"http://{(await web.pod())['status']['podIP']}:8000{HOOKS['resume']['path']}"
                        for name, again in ("warm", url), ("hook-alone", hook):
                            started = time.monotonic()
                            times[name].append(await self.first_byte(again) - started)
                await asyncio.gather(*(web.while_called(web.is_whole()) for web in resters))
        return summarized(times)


def summarized(times):
    for name, seconds in times.items():
        spread = min(seconds), *(quantiles(seconds) if len(seconds) > 1 else ()), max(seconds)
        print(f"{name}, least, quartiles and most:", *(f"{it:.4f}" for it in spread), file=sys.stderr)
    return {name.replace("-", "_"): median(seconds) for name, seconds in times.items() if seconds}


async def measure(runs, busy_runs, slow_runs):
    with scratch_folder() as scratch:
        await build_image(scratch / "image.tar")
        async with RealCluster() as cluster, await KubeClient.connect(cluster.kubeconfig) as kube:
            await load_image(cluster.nodes, scratch / "image.tar")
            async with BareInstall(cluster, kube, f"--beacon-image={IMAGE}") as install:
                bench = Bench(install)
                watching = await bench.set_up()
                idle = await bench.medians(IDLE, runs, busy=0)
                idle |= await bench.medians([SLOW_BASELINE, SLOW_OURS], slow_runs, busy=0)
                busy = await bench.medians([BASELINE, OURS], busy_runs, busy=10)
                # One Deployment occupies one of the controller's five workers, and so holds the baseline up far less.
                single = await bench.medians([BASELINE, OURS], busy_runs, busy=1)
                standby = await bench.standby_medians(runs)
                watching.cancel()
                fallbacks = install.log.count("the scheduler places the pod")
    return {
        **{f"idle_{name}_s": seconds for name, seconds in idle.items()},
        **{f"busy_{name}_s": seconds for name, seconds in busy.items()},
        **{f"one_deployment_{name}_s": seconds for name, seconds in single.items()},
        **{f"{name}_s": seconds for name, seconds in standby.items()},
        **{
            f"{name.replace('-', '_')}_{phase}_s": median(it[phase] for it in timelines)
            for name, timelines in bench.timelines.items()
            for phase in PHASES
        },
        "fallbacks": fallbacks,
        "idle_ratio": idle[OURS] / idle[BASELINE],
        "idle_beacon_ratio": idle[BEACON] / idle[BASELINE],
        "tokenless_beacon_ratio": idle["tokenless_beacon"] / idle["tokenless_baseline"],
        "slow_ratio": idle["slow_ours"] / idle["slow_baseline"],
        "busy_ratio": busy[OURS] / busy[BASELINE],
        "one_deployment_ratio": single[OURS] / single[BASELINE],
        "standby_ratio": standby["standby"] / idle[BASELINE],
        "slow_standby_ratio": standby["standby_slow"] / idle["slow_baseline"],
        "beyond_hook_s": standby["standby_hooks"] - standby["hook_alone"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--busy-runs", type=int, default=10, help="for ten Deployments, and as many for one")
    parser.add_argument("--slow-runs", type=int, default=10, help="from zero, for the server that takes 5 s to start")
    options = parser.parse_args()
    figures = asyncio.run(measure(options.runs, options.busy_runs, options.slow_runs))
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()

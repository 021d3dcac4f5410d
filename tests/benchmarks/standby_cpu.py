"""The operator's CPU for targets that are awake, on standby and asleep, on real nodes."""

import argparse
import asyncio
import json
import time

import psutil

from support.specs import pod_source
from upswell.kube.client import KubeClient
from upswell.sandbox.real_nodes.bare_install import BareInstall
from upswell.sandbox.real_nodes.cluster import RealCluster
from waking.sleeper import Tenant
from waking.standby import StandbyWorkload, server

SMALL = {"requests": {"cpu": "50m"}}


async def measure(count, seconds, selector):
    async with (
        RealCluster() as cluster,
        await KubeClient.connect(cluster.kubeconfig) as kube,
        BareInstall(cluster, kube) as install,
    ):
        tenant, names = Tenant(install, "default"), [f"web-{number}" for number in range(count)]
        (operator,) = (it for it in psutil.Process().children() if "operator" in it.cmdline())

        async def millicores(state, **activation):
            for name in names:
                await tenant.edit(name, activation=activation)
            for name in names:
                await tenant.state(state, name, 120)
            await asyncio.sleep(10)  # Pods stop, and status settles.
            before, began = sum(operator.cpu_times()[:2]), time.monotonic()
            await asyncio.sleep(seconds)
            return round(1000 * (sum(operator.cpu_times()[:2]) - before) / (time.monotonic() - began), 1)

        spec = {"metricsSources": [pod_source("hits_total", 100, path="/cgi-bin/metrics")]}
        workloads = (
            StandbyWorkload(tenant, it).create(server(it, SMALL), selector, spec=spec, after="30m") for it in names
        )
        await asyncio.gather(*workloads)
        return {
            "targets": count,
            "awake_millicores": await millicores("Awake"),
            "standby_millicores": await millicores("Standby", standby={"after": "1s"}),
            "asleep_millicores": await millicores("Asleep", idleAfter="2s"),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=30, help="for each of the three states")
    parser.add_argument("--selector", action="store_true", help="give the Services selectors")
    options = parser.parse_args()
    print(json.dumps(asyncio.run(measure(options.targets, options.seconds, options.selector))))


if __name__ == "__main__":
    main()

"""What the chart's default installation, with activation on, takes on two real nodes while there is nothing to do."""

import argparse
import asyncio
import json
import time

from e2e import machine
from e2e.release import COMPONENTS, NAMESPACE, Release
from support.helm import Helm
from support.image import build_image, prepare_base
from upswell.kube.client import KubeClient
from upswell.kube.resources import NAMESPACES
from upswell.sandbox.folders import scratch_folder
from upswell.sandbox.real_nodes.cluster import RealCluster
from upswell.sandbox.real_nodes.node import load_image

SETTLE_SECONDS = 25
"""The first full garbage collection comes after 20 s."""


async def measure(seconds, folder):
    await prepare_base()
    await build_image(folder / "image.tar")
    async with RealCluster() as cluster, await KubeClient.connect(cluster.kubeconfig) as kube:
        await load_image(cluster.nodes, folder / "image.tar")
        await kube.create(NAMESPACES.path(), {"metadata": {"name": NAMESPACE}})
        release = Release(cluster, kube, await Helm.create(folder, cluster.kubeconfig))
        await release.apply(activation={"namespaces": ["*"]})
        await release.leader()
        await asyncio.sleep(SETTLE_SECONDS)
        pods = await release.pods(*COMPONENTS)
        processes = {name: machine.container_process(cluster.nodes, pod) for name, pod in pods.items()}
        before, began = {name: sum(it.cpu_times()[:2]) for name, it in processes.items()}, time.monotonic()
        await asyncio.sleep(seconds)
        elapsed = time.monotonic() - began
        used = {name: 1000 * (sum(it.cpu_times()[:2]) - before[name]) / elapsed for name, it in processes.items()}
        private = {name: it.memory_full_info().uss / 2**20 for name, it in processes.items()}
    for name in pods:
        print(f"{name}: {used[name]:.1f}m, {private[name]:.0f} MiB")
    return {"millicores": round(sum(used.values()), 1), "private_mib": round(sum(private.values()))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to measure")
    with scratch_folder() as folder:
        print(json.dumps(asyncio.run(measure(parser.parse_args().seconds, folder))))


if __name__ == "__main__":
    main()

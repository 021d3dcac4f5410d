"""The operator's replicas and the activators of bench-scale."""

import asyncio
import contextlib
import random
import time

import psutil

from faults.operators import HOME
from faults.rig import ADDRESSES, RoutableAccounts
from support.activators import SERVICE_ACCOUNT, Fleet
from support.cluster import eventually
from support.placement.api import listed
from support.ports import unused_port
from upswell.kube.resources import AUTOSCALERS, NODES
from upswell.sandbox.operator_process import run_operator
from upswell.sandbox.stand_in_nodes import stand_in_node
from upswell.sources.exposition import find_lines

_SURGES = 10


class Installation:
    """It begins with one replica and two activators."""

    def __init__(self, sandbox, kube, folder):
        self.operators = []
        self._sandbox, self._kube = sandbox, kube
        self._fleet = Fleet(folder, RoutableAccounts(kube, HOME))

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self._stack = stack
            await self._join(self._fleet.link_port)
            for node in ADDRESSES:
                await self._kube.create(NODES.path(), stand_in_node(node))
                stack.push_async_callback((await self._fleet.start(node)).process.stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _join(self, link_port):
        flags = (
            *("--activation-namespace=*", f"--link-certificates={self._fleet.certificates}"),
            *(f"--activator-account={HOME}/{SERVICE_ACCOUNT}", f"--link-listen=127.0.0.1:{link_port}"),
        )
        self.operators.append(await self._stack.enter_async_context(run_operator(self._sandbox.kubeconfig, *flags)))

    async def as_three_replicas(self, count, seconds, cores_of_one, seconds_to_grow):
        """Two join. Then one of them is killed as some of its workloads surge, and the other stops."""
        for _ in range(2):
            await self._join(unused_port())
            await self._until_all_decide(count)
        statuses = [it["status"] for it in await listed(self._kube, AUTOSCALERS, "default")]
        warming = sum(any(metric["panicking"] for metric in it["metrics"]) for it in statuses)
        await asyncio.sleep(5)
        processes = [psutil.Process(it.pid) for it in self.operators]
        before, began = [sum(it.cpu_times()[:2]) for it in processes], time.monotonic()
        for _ in range(2):
            await asyncio.sleep(seconds / 2)
            shares = await self._totals("upswell_owned_autoscalers")
        cores = [
            (sum(it.cpu_times()[:2]) - was) / (time.monotonic() - began)
            for it, was in zip(processes, before, strict=True)
        ]
        memory = [round(it.memory_info().rss / 1e6) for it in processes]
        print(f"Three replicas: {shares} autoscalers, {[round(it, 3) for it in cores]} cores, {memory} MB", flush=True)

        page = (await (victim := self.operators.pop()).get("/metrics"))[1].encode()
        orphans = random.sample([it.labels["name"] for it in find_lines(page, "upswell_max_pods").series], _SURGES)
        await victim.process.stop()
        waits = await asyncio.gather(*map(seconds_to_grow, orphans))
        print(f"After a kill, its surges were acted on in {sorted(round(it, 1) for it in waits)} s")
        await self._until_all_decide(count)
        await self.operators.pop().process.stop(grace=20)
        await self._until_all_decide(count)
        return {
            "busiest_share": round(max(cores) / cores_of_one, 2),
            "started_afresh_after_joins": warming,
            "fail_over_s": round(max(waits), 1),
        }

    async def _until_all_decide(self, count):
        async def all_decide():
            shards = await self._totals("upswell_owned_shards")
            return max(shards) - min(shards) <= 1 and sum(await self._totals("upswell_metric_available")) == count

        await eventually(all_decide, 120, interval=3)

    async def _totals(self, name):
        pages = [(await it.get("/metrics"))[1].encode() for it in self.operators]
        return [round(sum(it.value for it in find_lines(page, name).series)) for page in pages]

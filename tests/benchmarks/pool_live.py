"""The pool and its peers side by side on the sandbox, each with a namespace and GPUs of its own."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, replace
from statistics import median

import aiohttp
import numpy as np

from benchmarks import pool_simulated as simulated
from benchmarks import pool_workload as fixed
from benchmarks.pool_simulated import Score
from support.cluster import deployment, eventually, fresh_namespace, ready_pods
from support.specs import autoscaler
from upswell.api.autoscaler import API_VERSION
from upswell.api.capacity_pool import KIND
from upswell.api.clock import parse_timestamp
from upswell.kube.client import KubeClient
from upswell.kube.informer import Informer
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, NODES, PODS, SERVICES
from upswell.runtime.conditions import READY, condition_of
from upswell.sandbox.cluster import Sandbox
from upswell.sandbox.demo.install import run_with_activator, service_url
from upswell.sandbox.imitation import SECONDS_PER_TOKEN
from upswell.sandbox.processes import free_port
from upswell.simulation.trace import Trace

SPEED = fixed.LIVE_SPEED
TURN_SECONDS = 13
"""Long enough for a pod to start, answer and become idle."""


def compressed(seconds):
    traces = {}
    for name, trace in fixed.demand(fixed.SEEDS[0]).items():
        times = (trace.began_at + trace.arrivals) / SPEED
        tokens = np.maximum(1, np.round(trace.durations / SPEED / SECONDS_PER_TOKEN))
        if (chosen := times < seconds).any():
            traces[name] = Trace.of(times[chosen], tokens[chosen] * SECONDS_PER_TOKEN, began_at=times[0])
    return traces


def in_turn(seconds):
    """Two models that are called in turn. On one GPU, each request finds the other model idle."""
    times = np.arange(0, max(seconds, 2 * TURN_SECONDS), TURN_SECONDS)
    turns = {"first": times[::2], "second": times[1::2]}
    return {name: Trace.of(own, np.full(len(own), SECONDS_PER_TOKEN), began_at=own[0]) for name, own in turns.items()}


@dataclass
class PodTimes:
    """As a watch saw it, in Unix time."""

    model: str
    created: float
    placed: float | None = None
    stopping: float | None = None
    ended: float | None = None


class Contender:
    def __init__(self, name, traces, *, gpus=fixed.GPUS, idle_after=fixed.IDLE_AFTER, division=None, is_pooled=False):
        self.gpus, self._traces = gpus, traces
        self.name, self.gpu = name, f"example.com/{name.replace('_', '-')}"
        self._idle_after, self._division, self._is_pooled = idle_after, division, is_pooled
        self._urls, self._pods, self._yields = {}, {}, set()
        self._requests = []
        """The model, the times of the request and of its end, its wait, and its status."""

    async def deploy(self, kube, namespace, port):
        self._kube, self._namespace = kube, namespace
        if self._is_pooled:
            spec = {"resource": self.gpu, "namespaces": [namespace], "minHold": f"{fixed.MIN_HOLD / SPEED:g}s"}
            body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": self.name}, "spec": spec}
            await kube.create(CAPACITY_POOLS.path(), body)
        # A model to which a fixed division gives no pod is not deployed, and its requests count as timed out.
        names = [it for it in self._models() if self._division is None or self._division.get(it)]
        await asyncio.gather(*(self._deploy(name, port) for name in names))

        async def is_sharing():
            status = (await kube.get(CAPACITY_POOLS.path(None, self.name))).get("status", {})
            return len(status.get("members", ())) == len(names) and condition_of(status, READY)["status"] == "True"

        if self._is_pooled:
            await eventually(is_sharing, 30)

    def _models(self):
        """One that has no request in so short a time is deployed all the same."""
        return fixed.demand(fixed.SEEDS[0]) if self.gpus == fixed.GPUS else self._traces

    async def _deploy(self, name, port):
        kube, namespace, pods = self._kube, self._namespace, self._division[name] if self._division else 0
        body = deployment(name, pods, {"startup-seconds": fixed.STARTUP / SPEED, "slots": fixed.SLOTS})
        container = {"ports": [{"containerPort": port}], "resources": {"limits": {self.gpu: "1"}}}
        body["spec"]["template"]["spec"]["containers"][0] |= container
        service = {"metadata": {"name": name}, "spec": {"ports": [{"port": 80, "targetPort": port}]}}
        spec = simulated.scaling(name, self._idle_after, SPEED)
        spec |= {"minReplicas": pods, "maxReplicas": pods} if pods else {}
        await kube.create(SERVICES.path(namespace), service)
        await kube.create(DEPLOYMENTS.path(namespace), body)
        await kube.create(AUTOSCALERS.path(namespace), autoscaler(name=name, **spec))
        await ready_pods(kube, namespace, name, pods, timeout=60)
        self._urls[name] = await service_url(kube, namespace, name)

    async def replay(self):
        pods, pools = Informer(self._kube, PODS, namespace=self._namespace), Informer(self._kube, CAPACITY_POOLS)
        pods.subscribe(self._pod_changed, lambda identity: self._pod_ended(self._pods[identity.uid]))
        pools.subscribe(self._pool_changed, lambda _: None)
        watches = [asyncio.create_task(it.run()) for it in ([pods, pools] if self._is_pooled else [pods])]
        requests = sorted(
            (trace.began_at + arrival, name, duration)
            for name, trace in self._traces.items()
            for arrival, duration in zip(trace.arrivals, trace.durations, strict=True)
        )
        connector, timeout, began = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=90), time.time()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, asyncio.TaskGroup() as group:
            for arrival, name, duration in requests:
                await asyncio.sleep(began + arrival - time.time())
                group.create_task(self._send(session, name, began + arrival, duration))
        await asyncio.sleep(1.5)  # The pool's status is written once a second.
        for watch in watches:
            watch.cancel()
        return self._figures(time.time())

    async def _send(self, session, name, due, duration):
        if name not in self._urls:
            self._requests.append((name, due, due, fixed.HOLD_TIMEOUT / SPEED, 504))
            return
        try:
            body = {"max_tokens": round(duration / SECONDS_PER_TOKEN)}
            async with session.post(f"{self._urls[name]}/v1/completions", json=body) as response:
                await response.read()
            status = response.status
        except (aiohttp.ClientError, TimeoutError):
            status = 0
        now = time.time()
        self._requests.append((name, due, now, now - due - duration * (status == 200), status))

    def _pod_changed(self, body):
        metadata, now = body["metadata"], time.time()
        life = self._pods.setdefault(metadata["uid"], PodTimes(metadata["labels"]["app"], now))
        life.placed = life.placed or (now if body["spec"].get("nodeName") else None)
        life.stopping = life.stopping or (now if "deletionTimestamp" in metadata else None)
        if body["status"].get("phase") in ("Succeeded", "Failed"):
            self._pod_ended(life)

    def _pod_ended(self, life):
        life.ended = life.ended or time.time()
        life.stopping = life.stopping or life.ended

    def _pool_changed(self, body):
        for it in body.get("status", {}).get("recentYields", ()) if body["metadata"]["name"] == self.name else ():
            giver, taker = (it.get(side, "").partition("/")[2] for side in ("from", "to"))
            self._yields.add((parse_timestamp(it["time"]), giver, taker, it["cause"]))

    def _handovers(self):
        """From the end of an idle giver's pod to the creation of the taker's, if that had a request and no pod."""
        lives = self._pods.values()
        for at, giver, taker, cause in sorted(self._yields):
            given = [it for it in lives if it.model == giver and it.ended and it.placed]
            if cause != "Idle" or not given:
                continue
            ended = min(given, key=lambda it: abs(it.stopping - at - 0.5)).ended  # A yield's time is in whole seconds.
            own = [it for it in lives if it.model == taker]
            has_pod = any(it.created <= ended < (it.stopping or np.inf) for it in own)
            is_waiting = any(name == taker and due <= ended < end for name, due, end, *_ in self._requests)
            if is_waiting and not has_pod:
                yield min((it.created for it in own if it.created > ended), default=time.time()) - ended

    def _figures(self, now):
        *_, waits, statuses = map(np.array, zip(*self._requests, strict=True))
        gpu_hours = sum((it.ended or now) - it.placed for it in self._pods.values() if it.placed) / 3600
        score = replace(Score.of(waits, statuses != 200, gpu_hours), timed_out=int((statuses == 504).sum()))
        figures = score.to_json() | {"failed": int((statuses != 200).sum()) - score.timed_out}
        if seconds := list(self._handovers()):
            handover = {"count": len(seconds), "median_s": round(median(seconds), 2), "most_s": round(max(seconds), 2)}
            figures |= {"yields": len(self._yields), "handover": handover}
        return figures


async def _replay(contenders, shows_log):
    async with contextlib.AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(Sandbox(nodes=2))
        kube = await stack.enter_async_context(await KubeClient.connect(sandbox.kubeconfig))
        for index, node in enumerate(sandbox.node_names):
            gpus = {it.gpu: str((it.gpus + index) // 2) for it in contenders}
            await kube.patch(NODES.path(None, node, "status"), {"status": {"capacity": gpus, "allocatable": gpus}})
        operator, port = await stack.enter_async_context(run_with_activator(sandbox, kube)), free_port()
        if shows_log:
            stack.callback(lambda: print(operator.log))
        namespaces = [await stack.enter_async_context(fresh_namespace(kube)) for _ in contenders]
        await asyncio.gather(*(it.deploy(kube, own, port) for it, own in zip(contenders, namespaces, strict=True)))
        return await asyncio.gather(*(it.replay() for it in contenders))


def measure(seconds, *, shows_log):
    """The peers get the settings that are best in a simulation of this very stretch."""
    traces = compressed(seconds)
    (idle_after, alone), (division, divided) = (
        simulated.best_idle_after(traces, SPEED),
        simulated.best_division(traces, SPEED),
    )
    expected = {
        Contender("pool", traces, is_pooled=True): simulated.autoscaled(
            traces, fixed.IDLE_AFTER, is_pooled=True, speed=SPEED
        ),
        Contender("independent", traces): alone[fixed.IDLE_AFTER],
        Contender("independent_best", traces, idle_after=idle_after): alone[idle_after],
        Contender("fixed_division", traces, division=division): divided,
    }
    alternating = Contender("turns", in_turn(seconds), gpus=1, is_pooled=True)
    *results, turns = asyncio.run(_replay([*expected, alternating], shows_log))
    figures = {
        it.name: found | {"simulated": expected[it].to_json()} for it, found in zip(expected, results, strict=True)
    }
    return figures | {"turns": turns, "requests": sum(map(len, traces.values())), "idle_after_s": idle_after / SPEED}

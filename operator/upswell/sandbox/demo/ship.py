"""The demo's second part: a RevisionSet gets a new image, and its traffic moves there under load."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND, REVISION_LABEL, SET_LABEL
from upswell.api.text import counted
from upswell.kube.client import Json, KubeClient
from upswell.kube.resources import PODS, REVISION_SETS
from upswell.runtime.conditions import READY, condition_of
from upswell.sandbox.cluster import Sandbox, SandboxError
from upswell.sandbox.demo.install import run_with_activator, service_url
from upswell.sandbox.demo.scenario import NAMESPACE
from upswell.sandbox.demo.sleep import Say
from upswell.sandbox.load import Load
from upswell.sandbox.processes import free_port

NAME = "shop"
_OLD, _NEW = f"{NAME}-1", f"{NAME}-2"
_PODS, _CLIENTS, _TARGET = 3, 15, 5.6
_TOKENS = 6
"""Short requests, so that the new revision's first 5% are soon enough to judge it by."""
_TIMEOUT = 120


@dataclass(frozen=True, slots=True)
class ShipResult:
    """What the move took, and what became of the requests."""

    move_seconds: float
    steady_pods: int
    peak_pods: int
    requests_served: int
    requests_failed: int

    @property
    def summary(self) -> str:
        return (
            f"{NAME}: moved to a new revision in {self.move_seconds:.0f} s, with at most {self.peak_pods} pods for a "
            f"need of {self.steady_pods}; {self.requests_served} requests served, {self.requests_failed} failed."
        )

    @property
    def failures(self) -> list[str]:
        return [f"{NAME} lost {counted(self.requests_failed, 'request')}"] if self.requests_failed else []


@dataclass(frozen=True, slots=True)
class _Snapshot:
    """The RevisionSet at one moment."""

    traffic: dict[str, int]
    pods: Counter[str]
    """By revision, with those that are starting or stopping."""
    ready: Counter[str]
    condition: Json

    def rests_on(self, revision: str) -> bool:
        is_whole = self.pods == self.ready == {revision: self.pods[revision]}
        return is_whole and self.traffic == {revision: 100} and self.condition.get("status") == "True"

    def describe(self) -> str:
        return "    ".join(
            f"{it} {self.traffic.get(it, 0):3}% of the traffic, {self.ready[it]}/{self.pods[it]} ready"
            for it in (_OLD, _NEW)
        )


async def run_ship_demo(say: Say) -> ShipResult:
    say("")
    say("Now shipping a revision under load. Starting a new cluster, with the operator and an activator.")
    async with (
        Sandbox() as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
        run_with_activator(sandbox, kube),
    ):
        result = await _Shipment(kube, say).play()
    say(result.summary)
    return result


class _Shipment:
    """Creates the RevisionSet, changes its image, and tells of each step."""

    def __init__(self, kube: KubeClient, say: Say) -> None:
        self._kube, self._say = kube, say
        self._port = free_port()
        self._waiting_for = "it has no status"

    async def play(self) -> ShipResult:
        source = {"metricSourceType": "activator", "targetMetric": "concurrency", "targetValue": _TARGET}
        spec = {"template": self._template(1), "autoscaling": {"maxReplicas": _PODS, "metricsSources": [source]}}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": NAME}, "spec": spec}
        await self._kube.create(REVISION_SETS.path(NAMESPACE), body)
        self._say(f"Creating the RevisionSet {NAME}, and keeping {_CLIENTS} requests in flight. None is sent twice.")
        try:
            async with asyncio.timeout(_TIMEOUT):
                url = await service_url(self._kube, NAMESPACE, NAME)
                async with Load(lambda: [url], tokens=_TOKENS) as load:
                    load.set_concurrency(_CLIENTS)
                    while not ((snapshot := await self._look()).rests_on(_OLD) and snapshot.pods[_OLD] == _PODS):  # noqa: ASYNC110
                        await asyncio.sleep(0.1)
                    seconds, peak = await self._move()
                    await load.finish()
        except TimeoutError:
            cause = f"{NAME} did not get to its new revision within {_TIMEOUT} s: {self._waiting_for}"
            raise SandboxError(f"The demo failed: {cause}.") from None
        return ShipResult(round(seconds, 1), _PODS, peak, load.served, load.failures.total())

    async def _move(self) -> tuple[float, int]:
        self._say(f"The load needs {counted(_PODS, 'pod')}. Changing the image from {NAME}:1 to {NAME}:2.")
        await self._kube.patch(REVISION_SETS.path(NAMESPACE, NAME), {"spec": {"template": self._template(2)}})
        began, peak, told = time.monotonic(), 0, None
        while True:
            snapshot, seconds = await self._look(), time.monotonic() - began
            peak = max(peak, snapshot.pods.total())
            if (line := snapshot.describe()) != told:
                self._say(f"{seconds:3.0f} s  {(told := line)}")
            if snapshot.rests_on(_NEW):
                return seconds, peak
            await asyncio.sleep(0.2)

    async def _look(self) -> _Snapshot:
        status = (await self._kube.get(REVISION_SETS.path(NAMESPACE, NAME))).get("status", {})
        pods = (await self._kube.get(PODS.path(NAMESPACE), {"labelSelector": f"{SET_LABEL}={NAME}"}))["items"]
        condition = condition_of(status, READY)
        self._waiting_for = condition.get("message", self._waiting_for)
        return _Snapshot(
            traffic={it["revision"]: it["percent"] for it in status.get("traffic", ())},
            pods=Counter(pod["metadata"]["labels"][REVISION_LABEL] for pod in pods),
            ready=Counter(pod["metadata"]["labels"][REVISION_LABEL] for pod in pods if _is_ready(pod)),
            condition=condition,
        )

    def _template(self, version: int) -> Json:
        container = {"name": "server", "image": f"{NAME}:{version}", "ports": [{"containerPort": self._port}]}
        return {"spec": {"containers": [container]}}


def _is_ready(pod: Json) -> bool:
    return condition_of(pod["status"], READY).get("status") == "True" and "deletionTimestamp" not in pod["metadata"]

"""Thousands of pods that do nothing but serve a vLLM-like page. The sandbox's own stand-ins would take a core."""

import asyncio
import contextlib
import functools
import gzip
import ipaddress
import random
from collections import Counter, defaultdict

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from support.cluster import deployment
from upswell.kube.client import KubeClient
from upswell.kube.informer import Informer
from upswell.kube.resources import NODES, PODS
from upswell.sandbox.cluster import CONTROLLER_MANAGER, SCHEDULER, STAND_INS, Sandbox
from upswell.sandbox.processes import free_port
from upswell.sandbox.stand_in_nodes import allow_many_sockets, stand_in_node
from upswell.sandbox.stand_in_pod import timestamp, write_with_retries

NAMESPACE = "default"
METRIC = "num_requests_running"
NODE_COUNT = 50
PAGE_BYTES = 50_000
LABELS = {"engine": "0", "model_name": "example/model-8b"}


@functools.cache
def histograms():
    """The bulk of the page. The counts are uneven, so that it compresses no better than a busy server's."""
    registry, chance = CollectorRegistry(), random.Random(0)
    while len(text := generate_latest(registry)) < PAGE_BYTES:
        name = f"vllm:request_phase_{chance.randrange(10**6)}_seconds"
        buckets = [round(0.01 * 1.7**power, 3) for power in range(18)]
        histogram = Histogram(name, "Time in one phase.", LABELS, buckets=buckets, registry=registry).labels(**LABELS)
        for _ in range(3000):
            histogram.observe(chance.lognormvariate(0, 2.5))
    return text


@functools.lru_cache(maxsize=256)
def reply(running, *, zipped):
    labels = ",".join(f'{name}="{value}"' for name, value in LABELS.items())
    gauge = f"# HELP vllm:{METRIC} Requests running.\n# TYPE vllm:{METRIC} gauge\nvllm:{METRIC}{{{labels}}} {running}\n"
    return reply_with(gauge.encode() + histograms(), zipped=zipped)


def reply_with(page, *, zipped):
    body, encoding = (gzip.compress(page), b"Content-Encoding: gzip\r\n") if zipped else (page, b"")
    head = b"HTTP/1.1 200 OK\r\nServer: uvicorn\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    return b"%b%bContent-Length: %d\r\n\r\n%b" % (head, encoding, len(body), body)


class PageServer(asyncio.Protocol):
    """Like vLLM, it compresses the page for a client that accepts gzip."""

    def __init__(self, answer):
        self._answer = answer
        self._request = b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            self._transport.write(self._answer(zipped=b"gzip" in self._request))
            self._request = b""


class PagePods:
    """Gives each pod a loopback address and makes it ready. `load(app)` is what one pod of that Deployment reports."""

    def __init__(self, kube, startup_seconds):
        self.load = lambda app: 0
        self.replies = {}
        """By Deployment, a fixed reply in place of the vLLM-like one."""
        self.ready = defaultdict(set)
        """By Deployment, the names of its ready pods."""
        self.scrapes = Counter()
        """By pod."""
        self.port = free_port()
        self._kube = kube
        self._startup_seconds = startup_seconds
        self._address = ipaddress.ip_address(f"127.{random.randrange(1, 255)}.0.0")
        self._running = {}
        self._deployed = 0

    def deployment(self, name, replicas):
        self._deployed += 1
        return deployment(name, replicas, nodeName=f"node-{self._deployed % NODE_COUNT}")

    async def run(self):
        async with asyncio.TaskGroup() as tasks:

            def changed(pod):
                name = pod["metadata"]["name"]
                if "deletionTimestamp" in pod["metadata"]:
                    self._running[name].cancel()
                elif name not in self._running:
                    self._running[name] = tasks.create_task(self._live(pod["metadata"]))

            watch = Informer(self._kube, PODS, metadata_only=True)
            watch.subscribe(changed, lambda identity: self._running.pop(identity.name).cancel())
            await watch.run()

    async def _live(self, metadata):
        namespace, name, app = metadata["namespace"], metadata["name"], metadata.get("labels", {}).get("app")

        def answer(*, zipped):
            self.scrapes[name] += 1
            return self.replies.get(app) or reply(self.load(app), zipped=zipped)

        await asyncio.sleep(self._startup_seconds)
        self._address += 1
        address, now = str(self._address), timestamp()
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": now}
        status = {"phase": "Running", "podIP": address, "startTime": now, "conditions": [ready]}
        server = await asyncio.get_running_loop().create_server(lambda: PageServer(answer), address, self.port)
        try:
            await write_with_retries(lambda: self._kube.patch(PODS.path(namespace, name, "status"), {"status": status}))
            self.ready[app].add(name)
            await asyncio.Event().wait()
        finally:
            self.ready[app].discard(name)
            server.close()


@contextlib.asynccontextmanager
async def cluster_of_page_pods(startup_seconds=0):
    """Yields the sandbox, a client and the PagePods. No controller is held back by its request rate."""
    allow_many_sockets()
    histograms()
    flags = {CONTROLLER_MANAGER: ["--kube-api-qps=1000", "--kube-api-burst=1000"]}
    async with (
        Sandbox(nodes=0, without=[SCHEDULER, STAND_INS], flags=flags) as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
        asyncio.TaskGroup() as tasks,
    ):
        for number in range(NODE_COUNT):
            await kube.create(NODES.path(), stand_in_node(f"node-{number}"))
        pods = PagePods(kube, startup_seconds)
        running = tasks.create_task(pods.run())
        yield sandbox, kube, pods
        running.cancel()

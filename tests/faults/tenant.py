"""The user of the cluster, who outlasts an outage, and notes what each autoscaler was allowed to do."""

import asyncio
import contextlib
import copy

from aiohttp import web

from faults.checks import GPU, AllowedCounts
from support.cluster import deployment, sandbox_annotations
from support.specs import autoscaler, external_source
from upswell.kube.client import ApiError, KubeError
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, PODS

NAMESPACE = "default"
POOLED = "pooled"
"""All that is in a pool's namespace shares a shard, so the pools have one of their own."""
TARGET = 10
"""The load that one pod should carry, as in every source of `support.specs`."""
WINDOW_SECONDS = 4


def page(load):
    return f"load {load:g}\n"


def workload(name, replicas=1, *, load=0, gpus=0, ours=False):
    """Only we place pods with GPUs, so an overcommitted node is never the result of a race with kube-scheduler."""
    placed_by = {"schedulerName": "upswell"} if ours or gpus else {}
    body = deployment(name, replicas, {"startup-seconds": 0.3, "metrics-page": page(load)}, **placed_by)
    if gpus:
        body["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {GPU: str(gpus)}}
    return body


def bare_pod(body):
    template = body["spec"]["template"]
    return {"metadata": template["metadata"] | {"name": body["metadata"]["name"]}, "spec": template["spec"]}


class Tenant:
    def __init__(self, kube):
        self.allowed_counts = {}
        self.totals = {}
        """The load that the external endpoint reports, by name."""
        self.stalls = 0
        """How often the watches have stalled, for load that moves at the worst moment."""
        self.endpoint_answers = asyncio.Event()
        self.endpoint_answers.set()
        self._kube, self._namespace = kube, NAMESPACE

    def within(self, namespace):
        """The same user, with the same allowed_counts and endpoint."""
        other = copy.copy(self)
        other._namespace = namespace
        return other

    @contextlib.asynccontextmanager
    async def serving(self):
        async def report(request):
            await self.endpoint_answers.wait()
            return web.Response(text=page(self.totals[request.path.strip("/")]))

        runner = web.ServerRunner(web.Server(report, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self._endpoint = f"127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    def external(self, name, total):
        self.totals[name] = total
        return external_source(self._endpoint, path=f"/{name}")

    async def autoscale(self, name, source, least, most, needed=0, **spec):
        self.allowed_counts[name] = AllowedCounts(least, most, needed)
        spec = {"minReplicas": least, "maxReplicas": most, "observeWindowSeconds": WINDOW_SECONDS, **spec}
        await self.create(AUTOSCALERS, autoscaler(source, name=name, **spec))

    async def replicas(self, name):
        return (await insist(self._kube.get, DEPLOYMENTS.path(self._namespace, name, "scale")))["spec"].get(
            "replicas", 0
        )

    async def get(self, resource, name):
        return await insist(self._kube.get, resource.path(self._namespace, name))

    async def listed(self, resource, label=""):
        return (await insist(self._kube.get, resource.path(self._namespace), {"labelSelector": label}))["items"]

    async def create(self, resource, body):
        await insist(self._kube.create, resource.path(self._namespace), body, unless=409)

    async def pool(self, name):
        return await insist(self._kube.get, CAPACITY_POOLS.path(name=name))

    async def patch(self, resource, name, body):
        await insist(self._kube.patch, resource.path(self._namespace, name), body, unless=404)

    async def annotate(self, pod, annotations):
        await self.patch(PODS, pod["metadata"]["name"], {"metadata": {"annotations": sandbox_annotations(annotations)}})

    async def delete(self, name, *resources):
        for resource in resources:
            await insist(self._kube.delete, resource.path(self._namespace, name), unless=404)


async def insist(call, *arguments, unless=None):
    """`unless` is the refusal that an earlier try, whose answer was lost, would cause."""
    while True:
        try:
            return await call(*arguments)
        except ApiError as error:
            if error.status == unless:
                return None
            if error.status in (400, 422):
                raise
        except KubeError:
            pass
        await asyncio.sleep(0.25)

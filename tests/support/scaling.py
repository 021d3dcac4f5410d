"""Driving PodAutoscalers in one namespace of a real control plane."""

import contextlib

from support.cluster import deployment, eventually, fresh_namespace, ready_pods
from support.specs import autoscaler
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, EVENTS, Resource


class Tenant:
    def __init__(self, kube, namespace):
        self.kube = kube
        self.namespace = namespace

    async def deploy(self, name="chat", replicas=1, page=None, **annotations):
        """Returns the pods once they are ready. Each serves `page` as its metrics."""
        annotations = {"startup-seconds": 0, **({"metrics-page": page} if page else {}), **annotations}
        await self.kube.create(DEPLOYMENTS.path(self.namespace), deployment(name, replicas, annotations))
        return await ready_pods(self.kube, self.namespace, name, replicas)

    async def limit_pods(self, count):
        """A quota, so that no further pod can start."""
        quotas = Resource("v1", "resourcequotas")
        body = {"metadata": {"name": "pods"}, "spec": {"hard": {"pods": str(count)}}}
        await self.kube.create(quotas.path(self.namespace), body)

        async def is_enforced():
            return (await self.kube.get(quotas.path(self.namespace, "pods")))["status"]["used"]

        await eventually(is_enforced)

    async def autoscale(self, *sources, **fields):
        """The window is short unless the test says otherwise, so that it need not wait long."""
        body = autoscaler(*sources, **{"observeWindowSeconds": 2, **fields})
        return await self.kube.create(AUTOSCALERS.path(self.namespace), body)

    async def edit(self, name="chat", **spec):
        return await self.kube.patch(AUTOSCALERS.path(self.namespace, name), {"spec": spec})

    async def delete(self, name="chat"):
        await self.kube.delete(AUTOSCALERS.path(self.namespace, name))

    async def resize(self, replicas, name="chat"):
        await self.kube.patch(DEPLOYMENTS.path(self.namespace, name, "scale"), {"spec": {"replicas": replicas}})

    async def replicas(self, name="chat", resource=DEPLOYMENTS):
        return (await self.kube.get(resource.path(self.namespace, name, "scale")))["spec"].get("replicas", 0)

    async def reaches(self, count, name="chat", resource=DEPLOYMENTS, timeout=30):
        async def has_count():
            assert await self.replicas(name, resource) == count, await self.status(name)
            return True

        await eventually(has_count, timeout)

    async def status(self, name="chat"):
        return (await self.kube.get(AUTOSCALERS.path(self.namespace, name))).get("status", {})

    async def until(self, check, name="chat", timeout=30):
        """The first status that passes `check`."""

        async def passes():
            status = await self.status(name)
            assert check(status), status
            return status

        return await eventually(passes, timeout)

    async def condition(self, kind, reason, name="chat", timeout=30):
        status = await self.until(lambda status: conditions(status)[kind]["reason"] == reason, name, timeout)
        return conditions(status)[kind]

    async def holds(self, reason, name="chat"):
        return await self.until(lambda status: status["hold"]["reason"] == reason, name)

    async def steps(self, name="chat"):
        history = (await self.status(name)).get("scalingHistory", ())
        return [(entry["previousScale"], entry["newScale"]) for entry in history]

    async def event(self, reason):
        async def recorded():
            return (await self.kube.get(EVENTS.path(self.namespace), {"fieldSelector": f"reason={reason}"}))["items"]

        return (await eventually(recorded))[0]


def conditions(status):
    return {condition["type"]: condition for condition in status["conditions"]}


@contextlib.asynccontextmanager
async def fresh_tenant(kube):
    async with fresh_namespace(kube) as namespace:
        yield Tenant(kube, namespace)

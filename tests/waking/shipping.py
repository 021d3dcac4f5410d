"""A RevisionSet of the web service in `sleeper`, and steady load on it."""

import asyncio
import contextlib
from collections import Counter

import aiohttp

from support.cluster import eventually
from support.scaling import conditions
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import REVISION_LABEL, SET_LABEL
from upswell.kube.client import JSON_PATCH
from upswell.kube.resources import PODS, REVISION_SETS, SERVICES
from waking.sleeper import workload

ANSWER_500 = r"""printf '%s\n' '#!/bin/sh' 'printf "Status: 500 Broken\r\n\r\npod broken"' > cgi-bin/work; """


def template(version, *, broken=False, port=8000, **options):
    """With no readiness probe, as a new user would write it."""
    spec = workload(version=version, **options)["spec"]["template"]["spec"]
    server = spec["containers"][0]
    del server["readinessProbe"]
    script = server["command"][2].replace("httpd -p 8001 && ", ANSWER_500 if broken else "")
    server["command"][2], server["ports"] = script.replace("8000", str(port)), [{"containerPort": port}]
    return {"spec": spec}


class RolloutDriver:
    def __init__(self, tenant, name="web"):
        self.tenant, self.kube, self.name = tenant, tenant.kube, name
        self.path = REVISION_SETS.path(tenant.namespace, name)

    async def create(self, **spec):
        body = {"apiVersion": API_VERSION, "kind": "RevisionSet", "metadata": {"name": self.name}, "spec": spec}
        await self.kube.create(REVISION_SETS.path(self.tenant.namespace), body)

    async def edit(self, **fields):
        """Each field is replaced whole."""
        patch = [{"op": "add", "path": f"/spec/{field}", "value": value} for field, value in fields.items()]
        await self.kube.patch(self.path, patch, content_type=JSON_PATCH)

    async def until(self, check, timeout=90):
        async def passes():
            body = await self.kube.get(self.path)
            assert body["status"]["observedGeneration"] == body["metadata"]["generation"]
            assert check(body["status"]), body["status"]
            return body["status"]

        return await eventually(passes, timeout)

    async def has_reason(self, reason, timeout=90, saying=""):
        def says_so(status):
            ready = conditions(status)["Ready"]
            return ready["reason"] == reason and saying in ready["message"]

        return conditions(await self.until(says_so, timeout))["Ready"]["message"]

    async def serves(self, split, timeout=120):
        """Waits until it is Ready, and checks that the split is then this one."""
        await self.has_reason("Serving", timeout)
        assert traffic(await self.until(bool)) == split
        for service in (await self.kube.get(SERVICES.path(self.tenant.namespace)))["items"]:
            self.tenant.addresses[service["metadata"]["name"]] = service["spec"]["clusterIP"]

    async def pods(self):
        """By revision, with those that are stopping."""
        found = await self.kube.get(PODS.path(self.tenant.namespace), {"labelSelector": f"{SET_LABEL}={self.name}"})
        running = (pod for pod in found["items"] if pod["status"]["phase"] not in ("Succeeded", "Failed"))
        return Counter(pod["metadata"]["labels"][REVISION_LABEL] for pod in running)

    async def has_pods(self, wanted):
        async def passes():
            assert await self.pods() == wanted
            return True

        await eventually(passes, 60)

    async def versions(self, count, name=None):
        return Counter([(await self.tenant.work(name=name or self.name))[1] for _ in range(count)])

    @contextlib.asynccontextmanager
    async def load(self, clients, seconds=0.2):
        """Gives a Counter of the versions that have answered, and of whatever else has come of a request."""
        results, is_over = Counter(), False

        async def client():
            while not is_over:
                try:
                    status, text = await self.tenant.get(f"/cgi-bin/work?{seconds}", self.name)
                    results[text.split()[1] if status == 200 else f"{status} {text}"] += 1
                except (aiohttp.ClientError, TimeoutError) as error:
                    results[repr(error)] += 1
                    return

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            yield results
        finally:
            is_over = True
            await asyncio.gather(*tasks)


def traffic(status):
    return {entry["revision"]: entry["percent"] for entry in status["traffic"] if entry["percent"]}

"""The web service of `sleeper`, with CPU to give back and an engine to suspend."""

import asyncio

from support.cluster import eventually, ready_pods
from upswell.kube.resources import DEPLOYMENTS, PODS
from upswell.sources.standby_mark import ANNOTATION
from waking.sleeper import workload

BURSTABLE = {"requests": {"cpu": "100m"}, "limits": {"cpu": "1"}}
GUARANTEED = {kind: {"cpu": "200m", "memory": "32Mi"} for kind in ("requests", "limits")}
HOOKS = {"suspend": {"path": "/cgi-bin/suspend"}, "resume": {"path": "/cgi-bin/resume"}}


def script(name, *lines):
    """A shell command that writes a CGI script, which runs these lines and then answers."""
    quoted = " ".join(f"'{line}'" for line in ("#!/bin/sh", *lines, r'printf "Content-Type: text/plain\r\n\r\n"'))
    return f"printf '%s\\n' {quoted} > cgi-bin/{name}; chmod +x cgi-bin/{name}; "


def engine(*, suspending="", resuming=""):
    """Its work fails while it is suspended. /calls lists its hooks' calls, and notes one that met running work."""
    log = "/tmp/www/calls"
    refuse = r'[ -e /tmp/suspended ] && printf "Status: 500 Suspended\r\n\r\nsuspended" && exit'
    return (
        f": > {log}; mv cgi-bin/work /tmp/work; "
        + script("work", refuse, "touch /tmp/busy.$$; /tmp/work; rm /tmp/busy.$$; exit")
        + script(
            "suspend",
            "touch /tmp/suspended",
            f"ls /tmp/busy.* >> {log} 2> /dev/null",
            f"echo $REQUEST_METHOD suspend >> {log}",
            suspending,
        )
        + script("resume", resuming, "rm -f /tmp/suspended", f"echo $REQUEST_METHOD resume >> {log}")
    )


def server(name="web", resources=BURSTABLE, hooks=None, container=None, **options):
    """Its probe is the kernel's to answer, so that its size on standby does not depend on this machine's load."""
    container = {
        "resources": resources,
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1},
        **(container or {}),
    }
    body = workload(name, start='eval eval "$HOOKS"', container=container, **options)
    body["spec"]["template"]["spec"]["containers"][0]["env"].append(
        # The kubelet takes $$ for an escaped dollar.
        {"name": "HOOKS", "value": (hooks or engine()).replace("$$", "$$$$")}
    )
    return body


def requests(pod):
    """By container, the CPU that the kubelet has given it."""
    statuses = *pod["status"]["containerStatuses"], *pod["status"].get("initContainerStatuses", ())
    return {it["name"]: it.get("resources", {}).get("requests", {}).get("cpu") for it in statuses}


def asked_for(pod):
    return pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]


def mark(pod):
    return pod["metadata"].get("annotations", {}).get(ANNOTATION)


def restarts(pod):
    return sum(it["restartCount"] for it in pod["status"]["containerStatuses"])


class StandbyWorkload:
    """One workload with standby."""

    def __init__(self, tenant, name="web"):
        self.tenant, self.kube, self.name = tenant, tenant.kube, name

    async def create(self, body=None, selector=False, resource=DEPLOYMENTS, activation=None, spec=None, **standby):
        """Returns once its Service leads to its pod."""
        tenant, name = self.tenant, self.name
        await self.kube.create(resource.path(tenant.namespace), body or server(name))
        await tenant.expose(name, selector)
        activation = {"idleAfter": "1h", "ignorePaths": ["/health"], "standby": {"after": "1s", **standby}} | (
            activation or {}
        )
        await tenant.activate(name, selector, spec=spec, **activation)
        (pod,) = await ready_pods(self.kube, tenant.namespace, name, 1, timeout=90)
        self.pod_name = pod["metadata"]["name"]
        await eventually(lambda: tenant.answers("/health", name), 60)
        return self

    async def pod(self):
        return await self.kube.get(PODS.path(self.tenant.namespace, self.pod_name))

    async def until(self, check, timeout=60, interval=0.1):
        async def passes():
            pod = await self.pod()
            assert check(pod), (mark(pod), requests(pod), pod["status"]["conditions"])
            return pod

        return await eventually(passes, timeout, interval)

    async def rests(self, **sizes):
        """Until status says so, and the containers have these sizes."""
        status = await self.tenant.state("Standby", self.name, 90)
        await self.until(
            lambda pod: mark(pod) and "suspending" not in mark(pod) and sizes.items() <= requests(pod).items()
        )
        return status

    async def is_whole(self, **sizes):
        return await self.until(lambda pod: not mark(pod) and sizes.items() <= requests(pod).items())

    async def work(self):
        return (await self.tenant.work(name=self.name))[0]

    async def while_called(self, wait):
        """Awaits this while requests keep the target from going back on standby. Each of them must be served."""
        waiting = asyncio.ensure_future(wait)
        try:
            while not waiting.done():
                await self.work()
                await asyncio.wait([waiting], timeout=0.2)
            return await waiting
        finally:
            waiting.cancel()

    async def calls(self):
        address = (await self.pod())["status"]["podIP"]
        return (await self.tenant.get("/calls", address=address, port=8000))[1].splitlines()

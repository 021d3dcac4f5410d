"""A web service that can sleep, and its clients."""

import asyncio
import contextlib

import aiohttp
import psutil

from support import scaling
from support.cluster import deployment, eventually, fresh_namespace, until_observed
from support.specs import activator_source, pod_source
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US
from upswell.kube.resources import DEPLOYMENTS, ENDPOINT_SLICES, PODS, SERVICES, Resource
from upswell.sandbox.real_nodes.images import BUSYBOX

_STARTING = asyncio.Lock()
GATE = "nc -l -p 8002 -e true"
"""Holds a pod or a request back until the test connects to it, where a sleep could end too soon."""
LOADING = {"name": "load", "image": BUSYBOX, "command": GATE.split()}
"""An init container that keeps the pod Pending."""

# /cgi-bin/work?N takes N seconds, or waits at the gate, and names its pod. /cgi-bin/metrics counts those requests.
SERVER = r"""
mkdir -p /tmp/www/cgi-bin && cd /tmp/www && echo ok > health && : > /tmp/hits
printf '%s\n' '#!/bin/sh' 'echo >> /tmp/hits' \
  "case \$QUERY_STRING in gate) $GATE;; *) sleep \${QUERY_STRING:-0};; esac" \
  'printf "Content-Type: text/plain\r\n\r\n%s %s" "$(hostname)" "$(cat /tmp/version)"' > cgi-bin/work
printf '%s\n' '#!/bin/sh' \
  'printf "Content-Type: text/plain\r\n\r\nhits_total %s\n" "$(wc -l < /tmp/hits)"' > cgi-bin/metrics
echo "$VERSION" > /tmp/version; chmod +x cgi-bin/*; $START
httpd -p 8001 && exec httpd -f -p 8000
"""
# The counter moves when a request begins, and each running request has a sleep of its own.
IN_FLIGHT = """echo 'echo requests_in_flight $(pidof sleep | wc -w)' >> cgi-bin/metrics"""


def workload(name="web", replicas=1, version="v1", start="", container=None, volumes=(), **pod_spec):
    pod_spec["volumes"] = [{"name": "tmp", "emptyDir": {}}, *volumes]
    body = deployment(name, replicas, terminationGracePeriodSeconds=1, **pod_spec)
    body["spec"]["template"]["spec"]["containers"][0] |= {
        "image": BUSYBOX,
        "command": ["sh", "-c", SERVER],
        "env": [
            {"name": key, "value": value} for key, value in {"VERSION": version, "START": start, "GATE": GATE}.items()
        ],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": 1},
        **(container or {}),
    }
    return body


def pausing(name, seconds, **pod_spec):
    body = workload(name, container={"lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}}, **pod_spec)
    body["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = seconds + 1
    return body


class Tenant(scaling.Tenant):
    def __init__(self, rig, namespace):
        super().__init__(rig.kube, namespace)
        self.rig = rig
        self.addresses = {}

    async def expose(self, name="web", selector=False, **spec):
        spec = {"ports": [{"name": "http", "port": 80, "targetPort": "http"}], **spec}
        body = {"metadata": {"name": name}, "spec": {"selector": {"app": name} if selector else None, **spec}}
        self.addresses[name] = (await self.kube.create(SERVICES.path(self.namespace), body))["spec"].get("clusterIP")

    async def activate(self, name="web", selector=False, sources=None, spec=None, **activation):
        usual = pod_source("hits_total", 100, path="/cgi-bin/metrics") if selector else activator_source()
        activation = {"service": name, "idleAfter": "2s", "idleMetric": "hits_total", **activation}
        await self.autoscale(
            *sources or [usual], name=name, **{"minReplicas": 0, "activation": activation, **(spec or {})}
        )

    async def sleeper(self, name="web", selector=False, body=None, resource=DEPLOYMENTS, **activation):
        """A workload that starts at zero. Returns once every activator holds its requests."""
        await self.kube.create(resource.path(self.namespace), body or workload(name, replicas=0))
        await self.expose(name, selector)
        await self.activate(name, selector, **{"idleAfter": "1h", "ignorePaths": ["/health"], **activation})
        await until_observed(self.kube, resource.path(self.namespace, name))
        await self.asleep(name)

    async def asleep(self, name="web"):
        await self.state("Asleep", name)
        await self.pods_are(lambda pods: not pods, name)
        for node in self.rig.cluster.nodes:
            await self.via_activator(node.name, name)
        await eventually(lambda: self.answers("/health", name))

    async def state(self, state, name="web", timeout=60):
        return (await self.until(lambda status: status["activation"]["state"] == state, name, timeout))["activation"]

    async def has_taken(self, *steps):
        await self.until(
            lambda status: tuple((it["previousScale"], it["newScale"]) for it in status["scalingHistory"]) == steps,
            "web",
            60,
        )

    async def last_wake(self, name="web"):
        status = await self.until(lambda status: status["activation"]["lastWake"]["firstByte"], name)
        return status["activation"]["lastWake"]

    async def get(self, path="/cgi-bin/work", name="web", port=80, address=None, timeout=90):
        """Status and text, on a new connection from the first node to the cluster IP."""
        cluster = self.rig.cluster
        connector = aiohttp.TCPConnector(socket_factory=lambda _: cluster.socket(cluster.nodes[0]))
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=timeout)) as session,
            session.get(f"http://{address or self.addresses[name]}:{port}{path}") as response,
        ):
            return response.status, await response.text()

    async def work(self, seconds=0, **where):
        """The pod and the version that served it."""
        status, text = await self.get(f"/cgi-bin/work?{seconds}", **where)
        assert status == 200, text
        return text.split()

    async def serves(self, version):
        """Waits for it, since kube-proxy and the activators follow a change a moment late."""

        async def is_served():
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                return (await self.work(timeout=2))[1] == version

        await eventually(is_served)

    async def open_gate(self, name="web"):
        """Opens the gate in every pod that waits at it now."""
        addresses = filter(None, (pod["status"].get("podIP") for pod in (await self.pods(name)).values()))
        await asyncio.gather(*(self.answers("/", address=address, port=8002) for address in addresses))

    async def open_gate_until(self, request, name="web"):
        async def is_done():
            await self.open_gate(name)
            return request.done()

        await eventually(is_done, 60)
        return await request

    async def at_work(self, count):
        """The pods that have been given a request, once they are so many."""

        async def has_count():
            busy = set()
            for name, pod in (await self.pods()).items():
                _, page = await self.get("/cgi-bin/metrics", address=pod["status"]["podIP"], port=8000)
                busy |= {name} if int(page.split()[1]) else set()
            return len(busy) == count and busy

        return await eventually(has_count)

    async def limit(self, hard):
        quotas = Resource("v1", "resourcequotas")
        await self.kube.create(quotas.path(self.namespace), {"metadata": {"name": "limit"}, "spec": {"hard": hard}})

        async def is_enforced():
            return (await self.kube.get(quotas.path(self.namespace, "limit")))["status"]["used"]

        await eventually(is_enforced, 60)

    async def answers(self, path, name="web", **where):
        try:
            return (await self.get(path, name, timeout=1, **where))[0] == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def slice(self, name="web"):
        labels = {"labelSelector": f"{MANAGED_BY}={US},{SERVICE_NAME}={name}"}
        return next(iter((await self.kube.get(ENDPOINT_SLICES.path(self.namespace), labels))["items"]), None)

    async def via_activator(self, node, name="web"):
        """The address and port of the activator on this node, as arguments for `get`."""

        async def is_listed():
            ours = await self.slice(name) or {}
            addresses = {it["nodeName"]: it["addresses"][0] for it in ours["endpoints"] or ()}
            return {"address": addresses[node], "port": ours["ports"][0]["port"]}

        return await eventually(is_listed)

    async def pods(self, name="web"):
        found = await self.kube.get(PODS.path(self.namespace), {"labelSelector": f"app={name}"})
        return {pod["metadata"]["name"]: pod for pod in found["items"] if "deletionTimestamp" not in pod["metadata"]}

    async def has_no_container(self):
        return not (await self.kube.get(PODS.path(self.namespace)))["items"]

    async def pods_are(self, check, name="web", timeout=60):
        async def passes():
            pods = await self.pods(name)
            assert check(pods), {pod: owner(body) for pod, body in pods.items()}
            return [pods]

        return (await eventually(passes, timeout, interval=0.05))[0]

    async def settled(self, count=1, name="web"):
        """Exactly so many pods, all the ReplicaSet's, and none with a cost left on it."""

        def is_ordinary(pod):
            return owner(pod) == "ReplicaSet" and "cost" not in str(pod["metadata"].get("annotations"))

        pods = await self.pods_are(lambda pods: len(pods) == count and all(map(is_ordinary, pods.values())), name)
        assert await self.replicas(name) == count
        return pods


@contextlib.asynccontextmanager
async def own_tenant(rig):
    async with _STARTING:
        await rig.start_operator()
    start = len(rig.log)
    async with fresh_namespace(rig.kube) as namespace:
        try:
            yield Tenant(rig, namespace)
        finally:
            print(log := rig.log[start:])
    assert "Traceback" not in log


@contextlib.contextmanager
def suspended(node, program):
    # Not it.name(), which fails for a process that has just ended. A child that has yet to exec has its parent's name.
    family = set(psutil.Process(node.pid).children(recursive=True))
    named = (it for it in psutil.process_iter(["name"]) if it in family and it.info["name"] == program)
    process = min(named, key=psutil.Process.create_time)
    process.suspend()
    try:
        yield process
    finally:
        process.resume()


def owner(pod):
    return pod["metadata"]["ownerReferences"][0]["kind"]

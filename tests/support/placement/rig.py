"""The scheduler and its kopf handler inside the test's process, behind a relay, with only its documented rights.

There is no kubelet, so an evicted pod stays terminating until the test removes it.
"""

import asyncio
import contextlib
import signal

import kopf

from support.cluster import SERVICE_ACCOUNTS, eventually
from support.placement import api
from support.placement import objects as o
from upswell.control import handlers
from upswell.control.scheduler.controller import Scheduler
from upswell.control.sharding.lock import Lock
from upswell.kube.client import KubeClient
from upswell.kube.fence import Fence
from upswell.kube.resources import NODES, PODS, Resource
from upswell.kube.watches import Watches
from upswell.runtime.events import EventRecorder

PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
PRIORITIES = {"low": 10, "middle": 50, "high": 100}
RIGHTS = [
    ("", "pods nodes namespaces persistentvolumes persistentvolumeclaims", "list watch"),
    ("storage.k8s.io", "csinodes volumeattachments", "list watch"),
    ("resource.k8s.io", "resourceslices resourceclaims", "list watch"),
    ("policy", "poddisruptionbudgets", "list watch"),
    ("", "pods", "get create delete"),
    ("", "pods/binding pods/eviction", "create"),
    ("", "pods/status", "patch"),
    ("", "events", "create patch"),
]
RUNNING = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


async def create_priority_classes(kube):
    for name, value in PRIORITIES.items():
        await kube.create(PRIORITY_CLASSES.path(), {"metadata": {"name": name}, "value": value})


async def create_account(kube):
    """Returns its token."""
    group, metadata = "rbac.authorization.k8s.io", {"name": "placement"}
    rules = [{"apiGroups": [each], "resources": kinds.split(), "verbs": verbs.split()} for each, kinds, verbs in RIGHTS]
    binding = {
        "metadata": metadata,
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", **metadata},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", **metadata}],
    }
    await kube.create(SERVICE_ACCOUNTS.path("default"), {"metadata": metadata})
    await kube.create(Resource(f"{group}/v1", "clusterroles").path(), {"metadata": metadata, "rules": rules})
    await kube.create(Resource(f"{group}/v1", "clusterrolebindings").path(), binding)
    issued = await kube.create(SERVICE_ACCOUNTS.path("default", "placement", "token"), {"spec": {}})
    return issued["status"]["token"]


class Rig:
    """`kube` is the administrator's client, which does not go through the relay."""

    def __init__(self, kube, namespace, relay, kubeconfig, cleanup):
        self.kube = kube
        self.namespace = namespace
        self.relay = relay
        self.kubeconfig = kubeconfig
        self._cleanup = cleanup

    async def start(self, *, leadership=None, namespaces=(), wait=True):
        self.client = await self._cleanup.enter_async_context(await KubeClient.connect(self.kubeconfig))
        watches, events = Watches(self.client), EventRecorder(self.client)
        fence = leadership or Fence(is_open=True)
        scheduler = Scheduler(
            self.client, watches, events, namespaces, fence=fence, leadership=fence, lock=Lock(), twin_lock=Lock()
        )
        self.run_beside(watches.run(), events.run(), scheduler.run(), self._run_kopf(scheduler))
        self.cluster = scheduler.cache.cluster
        if wait:
            await eventually(lambda: scheduler.cache.synced)
        return scheduler

    async def _run_kopf(self, scheduler):
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.peering.standalone = settings.scanning.disabled = True
        settings.posting.enabled = False
        settings.process.ultimate_exiting_timeout = None
        handlers.watch_pods(registry, settings, scheduler)

        @kopf.on.login(registry=registry)
        async def log_in(**_):
            login = await self.client.credentials.login()
            return kopf.ConnectionInfo(server=login.server, token=login.authorization.split()[-1])

        handled = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        tasks = await kopf.spawn_tasks(registry=registry, settings=settings, clusterwide=True, identity="test")
        for number, handler in handled.items():
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, handler)
        # Cancelling this cancels kopf's own tasks. `kopf.operator` would cancel every task of the test run.
        await asyncio.gather(*tasks, return_exceptions=True)

    def run_beside(self, *coroutines):
        for coroutine in coroutines:
            self._cleanup.push_async_callback(_stop, asyncio.create_task(coroutine))

    async def node(self, name, **fields):
        return await self.kube.create(NODES.path(), o.node(name, **fields))

    async def pod(self, name, requests=None, **fields):
        """One that names our scheduler, or with `on`, one that is running there."""
        defaults = {"status": RUNNING} if "on" in fields else {"schedulerName": "upswell"}
        body = o.pod(name, requests, **{"namespace": self.namespace, **defaults, **fields})
        return await api.create(self.kube, PODS, body)

    async def get(self, name):
        return await self.kube.get(PODS.path(self.namespace, name))

    async def bound(self, name):
        return await api.bound_node(self.kube, self.namespace, name)

    async def refused(self, name, words):
        return await api.refused(self.kube, self.namespace, name, words)

    async def remove(self, name):
        await api.remove_pod(self.kube, self.namespace, name)

    async def terminating(self):
        pods = await api.listed(self.kube, PODS, self.namespace)
        return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]}

    async def seen(self, name):
        await eventually(lambda: self.cluster.pods.get(name, self.namespace))


async def _stop(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task

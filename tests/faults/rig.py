"""The cluster that the faults strike: a sandbox, three replicas and two activators, in a network of their own."""

import asyncio
import contextlib
import itertools
import os
import subprocess

import psutil
from prometheus_client.parser import text_string_to_metric_families

from e2e.audit import Audit
from faults.checks import GPU, Usage
from faults.operators import ACCOUNT, HOME, Replica, find_faketime, issue_token
from faults.tenant import POOLED
from support.activators import SERVICE_ACCOUNT, ClusterAccounts, Fleet
from support.cluster import SERVICE_ACCOUNTS, eventually
from support.ports import unused_port
from upswell.kube.client import KubeClient
from upswell.kube.resources import NAMESPACES, NODES, PODS, Resource
from upswell.link.messages import AUDIENCE
from upswell.sandbox.cluster import API_SERVER, Sandbox
from upswell.sandbox.real_nodes import kernel
from upswell.sandbox.real_nodes.requirements import find_program, require_real_nodes
from upswell.sandbox.stand_in_nodes import POD_PREFIX

GPUS_PER_NODE = 3
REPLICAS = 3
PATIENCE = 90
"""For whatever has no promised time."""
ADDRESSES = {"stand-in-1": "10.240.0.11", "stand-in-2": "10.240.0.12"}
_LINGER = "--linger-seconds=5"
"""The look for leaks waits for the last route to go."""
_ROLE_BINDINGS = Resource("rbac.authorization.k8s.io/v1", "clusterrolebindings")
# The API server's cache would hide a compaction from the watchers of these kinds.
_UNCACHED = "--watch-cache-sizes=pods#0,services#0,deployments.apps#0,endpointslices.discovery.k8s.io#0"


def require_machine():
    require_real_nodes({"iproute2": "ip"})
    find_faketime()


def enter_private_network():
    """For this thread and all that it starts. EndpointSlices refuse loopback, so pods need other addresses."""
    kernel.unshare(kernel.Namespace.NETWORK)
    commands = ["link set lo up", *(f"address add {address}/32 dev lo" for address in ADDRESSES.values())]
    commands.append("route add local 10.241.0.0/16 dev lo")
    os.environ[POD_PREFIX] = "10.241"
    subprocess.run([find_program("ip"), "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


class RoutableAccounts(ClusterAccounts):
    async def create(self, node):
        identity = await super().create(node)
        identity.address = ADDRESSES[node]
        status = {"podIP": identity.address, "podIPs": [{"ip": identity.address}]}
        await self.kube.patch(PODS.path(self.namespace, identity.name, "status"), {"status": status})
        return identity

    async def token(self, service_account, pod_name):
        pod = {"apiVersion": "v1", "kind": "Pod", "name": pod_name}
        return await issue_token(self.kube, service_account, audiences=[AUDIENCE], boundObjectRef=pod)


class Rig:
    """The veteran and the activators are never killed, so that whatever leaks has the whole run to pile up."""

    def __init__(self, folder):
        self.folder = folder
        self.audit = Audit(folder)
        self.replicas = []
        """Every operator process so far."""
        self._numbers, self._starting = itertools.count(1), set()

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as self._stack:
            enter = self._stack.enter_async_context
            flags = [*self.audit.flags, "--audit-log-maxsize=100000", _UNCACHED]
            self.sandbox = await enter(Sandbox(nodes=len(ADDRESSES), flags={API_SERVER: flags}))
            self.kube = await enter(await KubeClient.connect(self.sandbox.kubeconfig))
            await self._furnish()
            self._fleet = Fleet(self.folder, RoutableAccounts(self.kube, HOME))
            self._link_ports = [unused_port() for _ in range(REPLICAS + 1)]
            operators = [f"127.0.0.1:{port}" for port in self._link_ports]
            self.veteran = await self.join()
            for node in ADDRESSES:
                member = await self._fleet.start(node, _LINGER, operators=operators, wait=None)
                self._stack.push_async_callback(member.process.stop)
            await self.veteran.process.until(self.veteran.leads)
            for member in self._fleet.members:
                await member.until("/readyz")
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def living(self):
        return [replica for replica in self.replicas if not replica.killed]

    @property
    def relays(self):
        return [replica.relay for replica in self.living]

    @property
    def processes(self):
        """The operators and activators that should be running."""
        return [it.process for it in (*self.living, *self._fleet.members)]

    async def leader(self):
        """Waits for one, and for every replica to be ready."""

        async def all_are_ready_and_one_leads():
            if all([await replica.is_ready() for replica in self.living]):
                return [replica for replica in self.living if await replica.leads()]
            return None

        return (await eventually(all_are_ready_and_one_leads, PATIENCE, interval=0.25))[0]

    async def usage(self):
        pages = [(await member.get("/metrics"))[1] for member in self._fleet.members]
        processes = [psutil.Process(member.process.pid) for member in self._fleet.members]
        samples = [it for page in pages for family in text_string_to_metric_families(page) for it in family.samples]
        return Usage(
            **await self.veteran.usage(),
            activator_memory_mb=round(sum(it.memory_info().rss for it in processes) / 1e6, 1),
            activator_memory_blocks=int(sum(it.value for it in samples if it.name.endswith("_memory_blocks"))),
            activator_files=sum(it.num_fds() for it in processes),
            activator_series=len(samples),
        )

    async def resize(self, count=REPLICAS):
        """Those that are too many leave cleanly, the oldest first, but never the veteran."""
        for replica in self.living[1 : 1 + max(0, len(self.living) - count)]:
            await replica.leave()
        await asyncio.gather(*(self.join() for _ in range(count - len(self.living))))

    async def join(self):
        link_port = next(port for port in self._link_ports if port not in self._ports_in_use)
        self._starting.add(link_port)
        flags = (
            *("--allow-local-endpoints", "--activation-namespace=*", f"--link-certificates={self._fleet.certificates}"),
            *(f"--activator-account={HOME}/{SERVICE_ACCOUNT}", "--propagation-delay=2s"),
        )
        replica = Replica(f"operator-{next(self._numbers)}", link_port, self.folder)
        self.replicas.append(await self._stack.enter_async_context(replica.running(self.sandbox, self.kube, flags)))
        self._starting.remove(link_port)
        return replica

    @property
    def _ports_in_use(self):
        return self._starting | {it.link_port for it in self.replicas if not it.has_ended}

    async def _furnish(self):
        await self.kube.create(NAMESPACES.path(), {"metadata": {"name": POOLED}})
        await self.kube.create(SERVICE_ACCOUNTS.path(HOME), {"metadata": {"name": ACCOUNT}})
        binding = {
            "metadata": {"name": ACCOUNT},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": HOME, "name": ACCOUNT}],
        }
        await self.kube.create(_ROLE_BINDINGS.path(), binding)
        gpus = {GPU: str(GPUS_PER_NODE)}
        for node in ADDRESSES:
            status = {"capacity": gpus, "allocatable": gpus}
            await self.kube.patch(NODES.path(name=node, subresource="status"), {"status": status})

"""Upswell on real nodes with no image or chart: the operator and one activator a node, as plain processes."""

import asyncio
from pathlib import Path
from typing import Self

from upswell.kube.client import KubeClient
from upswell.kube.resources import PODS, Resource
from upswell.link.messages import AUDIENCE, SERVER_NAME
from upswell.sandbox.credentials import self_signed
from upswell.sandbox.processes import Process, python_module
from upswell.sandbox.real_nodes.cluster import RealCluster
from upswell.sandbox.real_nodes.images import BUSYBOX
from upswell.sandbox.real_nodes.network import CONTROL_PLANE_ADDRESS
from upswell.sandbox.real_nodes.node import Node
from upswell.sandbox.real_nodes.requirements import find_program

NAMESPACE, _ACCOUNT = "kube-system", "upswell-activator"
_ACCOUNTS = Resource("v1", "serviceaccounts")
_LINK = f"{CONTROL_PLANE_ADDRESS}:8443"
_BEACON_PORT = "--beacon-port=8081"


class BareInstall:
    """Runs the operator, and an activator on each node, as plain processes inside `async with`."""

    def __init__(self, cluster: RealCluster, kube: KubeClient, *operator_flags: str) -> None:
        self.cluster = cluster
        self.kube = kube
        self.activators: list[Process] = []
        self._operators: list[Process] = []
        self._operator_flags = operator_flags
        self._folder = cluster.folder / "upswell"

    async def __aenter__(self) -> Self:
        self._folder.mkdir()
        self_signed(self._folder, SERVER_NAME)
        try:
            await self.cluster.control_plane.install_crds()
            await self.kube.create(_ACCOUNTS.path(NAMESPACE), {"metadata": {"name": _ACCOUNT}})
            await asyncio.gather(*map(self._start_on_node, self.cluster.nodes))
            await self.start_operator()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in *self._operators, *self.activators:
            await process.stop()

    @property
    def log(self) -> str:
        """The logs of all operator processes so far."""
        return "".join(process.log_text() for process in self._operators)

    async def start_operator(self) -> None:
        """Start the operator unless it is running, and wait until every activator has connected to it."""
        if self._operators and self._operators[-1].returncode is None:
            return
        command = python_module(
            *("upswell", "operator", f"--kubeconfig={self.cluster.kubeconfig}", "--no-leader-election"),
            *("--activation-namespace=*", f"--link-listen={_LINK}", f"--link-certificates={self._folder}"),
            *(f"--activator-account={NAMESPACE}/{_ACCOUNT}", _BEACON_PORT, "--propagation-delay=2s"),
            *self._operator_flags,
        )
        log = self._folder / f"operator-{len(self._operators)}.log"
        self._operators.append(process := await Process.start("The operator", self.cluster.command(*command), log=log))

        async def is_connected() -> bool:
            return process.log_text().count(" is connected") >= len(self.cluster.nodes)

        await process.until(is_connected)

    async def kill_operator(self) -> None:
        await self._operators[-1].stop()

    async def create_activator_pod(self, name: str, node: Node, *, host_network: bool) -> None:
        """An activator runs outside its pod. The pod only gives it an identity and an address."""
        spec = {"nodeName": node.name, "hostNetwork": host_network, "serviceAccountName": _ACCOUNT}
        idle = {"name": "identity", "image": BUSYBOX}
        await self.kube.create(
            PODS.path(NAMESPACE), {"metadata": {"name": name}, "spec": spec | {"containers": [idle]}}
        )

    async def start_activator(self, pod: str, network_namespace: Path) -> Process:
        request = {"audiences": [AUDIENCE], "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}}
        issued = await self.kube.create(
            _ACCOUNTS.path(NAMESPACE, _ACCOUNT, "token"), {"spec": request | {"expirationSeconds": 86400}}
        )
        (token := self._folder / f"{pod}.token").write_text(issued["status"]["token"])
        flags = f"--operator={_LINK}", f"--token-file={token}", f"--ca-file={self._folder}/tls.crt", _BEACON_PORT
        in_network: list[str | Path] = [find_program("nsenter"), f"--net={network_namespace}", "--"]
        command = [*in_network, *python_module("upswell", "activator", *flags)]
        return await Process.start(pod, command, log=self._folder / f"{pod}.log")

    async def _start_on_node(self, node: Node) -> None:
        await self.create_activator_pod(name := f"activator-{node.name}", node, host_network=True)
        self.activators.append(await self.start_activator(name, node.network_namespace))

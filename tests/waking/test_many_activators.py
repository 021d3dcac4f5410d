"""A Service with more requests than three activators should carry. Two more run in pods' networks for it."""

import asyncio
import contextlib
from pathlib import Path

from e2e.machine import container_process
from support.cluster import eventually, is_ready
from upswell.http.sockets import raise_file_limit
from upswell.kube.resources import PODS
from upswell.sandbox.real_nodes.bare_install import NAMESPACE
from waking.sleeper import workload

REQUESTS = 1600


@contextlib.asynccontextmanager
async def extra_activator(rig, node):
    path = PODS.path(NAMESPACE, name := f"extra-activator-{node.name}")
    await rig.create_activator_pod(name, node, host_network=False)

    async def container():
        return is_ready(pod := await rig.kube.get(path)) and container_process([node], pod)

    process = await rig.start_activator(name, Path(f"/proc/{(await eventually(container, 60)).pid}/ns/net"))
    try:
        await eventually(lambda: "linked to" in process.log_text())
        yield
    finally:
        await process.stop()
        await rig.kube.delete(path, {"gracePeriodSeconds": 0})
    assert "Traceback" not in process.log_text()


async def test_a_fourth_activator_joins_a_crowded_service_and_no_request_is_lost(tenant, rig):
    raise_file_limit()

    async def pause(is_paused):
        await tenant.edit("web", paused=is_paused)
        await tenant.until(lambda status: ("pause" in status["activation"]["message"]) == is_paused, "web")

    async def lists(count):
        endpoints = (await tenant.slice())["endpoints"]
        return len(endpoints) == count and endpoints

    async with extra_activator(rig, rig.cluster.nodes[0]), extra_activator(rig, rig.cluster.nodes[1]):
        body = workload(replicas=0, start="cp health page")
        await tenant.sleeper(body=body, maxConcurrency=8, spec={"maxReplicas": 1})
        before = await eventually(lambda: lists(3))
        await pause(True)  # The requests are then held, and so are all under way at once.
        async with asyncio.TaskGroup() as tasks:
            requests = [tasks.create_task(tenant.get("/page")) for _ in range(REQUESTS)]
            (fourth,) = [it for it in await eventually(lambda: lists(4), 60) if it not in before]
            port = (await tenant.slice())["ports"][0]["port"]
            requests.append(tasks.create_task(tenant.get("/page", address=fourth["addresses"][0], port=port)))
            await pause(False)
        assert {it.result() for it in requests} == {(200, "ok\n")}

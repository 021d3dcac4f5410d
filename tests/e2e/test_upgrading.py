"""The upgrade from an earlier commit, with its chart and its code, and the rollback to it."""

import asyncio
import contextlib
import subprocess

from e2e.release import Release
from e2e.sleepers import Ledger, Sleeper
from e2e.workloads import http_session
from support.cluster import eventually, fresh_namespace, is_ready
from support.helm import CHART, ROOT
from support.image import REPOSITORY, build_image_running
from support.needs import lack
from support.side_by_side import lengthy, side_by_side
from upswell.kube.resources import PODS
from upswell.sandbox.folders import scratch_folder
from upswell.sandbox.real_nodes.node import load_image

EARLIER = "f5fab44"
GATE_PORT = 8002
GATE = f"import socket; socket.create_server(('', {GATE_PORT})).accept()"
"""A container that runs this first does not listen until the test has called it."""

if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", f"{EARLIER}^{{commit}}"], capture_output=True).returncode:
    lack(f"the commit {EARLIER} is not in this checkout: fetch the whole history")


@contextlib.asynccontextmanager
async def earlier_chart(cluster):
    """The nodes also get that commit's code, as an image with the commit for its tag."""
    with scratch_folder() as folder:
        archive = ["git", "-C", ROOT, "archive", f"--output={folder}/source.tar", EARLIER, "charts", "crds", "operator"]
        for command in archive, ["tar", "-C", folder, "-xf", folder / "source.tar"]:
            await asyncio.to_thread(subprocess.run, command, check=True)
        await build_image_running(folder / "operator", EARLIER, folder / "image.tar")
        await load_image(cluster.nodes, folder / "image.tar")
        (folder / "image.tar").unlink()
        yield folder / "charts" / "upswell"


async def living_pods(kube, sleeper):
    found = await kube.get(PODS.path(sleeper.namespace), {"labelSelector": f"app={sleeper.name}"})
    return [pod for pod in found["items"] if "deletionTimestamp" not in pod["metadata"]]


async def until_one_ordinary_pod(kube, sleeper):
    async def has_one():
        pods = await living_pods(kube, sleeper)
        assert [(pod["metadata"]["ownerReferences"][0]["kind"], is_ready(pod)) for pod in pods] == [
            ("ReplicaSet", True)
        ]
        return (await sleeper.deployment())["spec"]["replicas"] == 1

    await eventually(has_one, 60)


async def open_gate(cluster, address):
    with cluster.socket() as caller, contextlib.suppress(OSError):
        caller.setblocking(False)
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(caller, (address, GATE_PORT)), 2)
        return True


def eras(audit, release, an_earlier_pod):
    """Which release held the Lease, in order. A pod may write beside the holder only if both are of the present one."""

    def era(pod):
        return "earlier" if pod.rpartition("-")[0] == an_earlier_pod.rpartition("-")[0] else "present"

    holder, found = "", []
    writes = [it for it in audit.writes(0) if it.account == release.name and "sweep" not in it.pod]
    for call in sorted(writes, key=lambda call: call.time):
        if (call.resource, call.name) == ("leases", release.name) and call.status < 300:
            holder = call.body["spec"].get("holderIdentity", "").partition("_")[0]
            found += [era(holder)] if holder and found[-1:] != [era(holder)] else []
        elif call.resource not in ("leases", "selfsubjectaccessreviews", "tokenreviews"):
            assert holder == call.pod or (holder and era(holder) == era(call.pod) == "present"), call
    return found


@side_by_side
@lengthy
async def test_all_that_an_earlier_leader_left_is_taken_over_under_load(cluster, kube, helm, audit):
    release = Release(cluster, kube, helm, "upswell-upgraded")
    async with contextlib.AsyncExitStack() as stack:
        quiet, busy, slow = namespaces = [await stack.enter_async_context(fresh_namespace(kube)) for _ in range(3)]
        chart = await stack.enter_async_context(earlier_chart(cluster))
        ledger = await stack.enter_async_context(Ledger(cluster))
        patient = await stack.enter_async_context(http_session(cluster, timeout=300))
        values = {"replicas": 2, "crds": {"install": False}, "watchNamespaces": namespaces}
        values |= {"placement": {"enabled": True}, "activation": {"namespaces": ["*"]}}
        await release.apply(chart=chart, image={"repository": REPOSITORY, "tag": EARLIER}, **values)
        stack.push_async_callback(release.helm, "uninstall", "--no-hooks")
        stack.push_async_callback(release.print_logs)

        kinds = (quiet, "direct"), (quiet, "proxied"), (busy, "proxied"), (slow, "proxied")
        *asleep, loaded, waking = sleepers = [Sleeper(cluster, kube, *kind) for kind in kinds]
        for sleeper in sleepers:
            sleeper.spec["activation"] |= {"idleAfter": "1h", "holdTimeout": "5m"}
        loaded.container["command"] = ledger.server_command
        python, flag, server, *arguments = ledger.server_command
        waking.container["command"] = [python, flag, f"{GATE}\n{server}", *arguments]
        earlier_leader = await release.leader()
        await asyncio.gather(*(sleeper.create() for sleeper in sleepers))
        ports = [(await sleeper.slice())["ports"] for sleeper in sleepers]

        narrowed = values | {"activation": {"namespaces": [quiet]}}
        assert "too old" in (await release.helm("upgrade", CHART, values=narrowed, check=False)).stderr

        async def first_pod():
            pods = await living_pods(kube, waking)  # There are two for a moment, during the hand-over.
            return len(pods) == 1 and pods[0]["status"]["podIP"] and pods[0]

        async def has_changed_hands():
            pods = await release.pods()
            return earlier_leader not in pods and (await release.holder()).partition("_")[0] in pods

        held = asyncio.create_task(ledger.request(patient, waking.url, "held"))
        async with ledger.loading(loaded.url):
            await eventually(lambda: living_pods(kube, waking), 60)
            pod = await eventually(first_pod, 60)
            await release.apply(**values | {"activation": {"namespaces": ["*"], "propagationDelay": "2s"}})
            await eventually(has_changed_hands, 120, interval=0.5)
            assert not held.done()
            await eventually(lambda: open_gate(cluster, pod["status"]["podIP"]), 60)
            assert await asyncio.wait_for(held, 60) == pod["metadata"]["name"]
            await release.leader()

        ledger.assert_each_was_served_once()
        assert [(await sleeper.slice())["ports"] for sleeper in sleepers] == ports
        assert audit.scalings(quiet) == []
        assert await asleep[0].complete() == 200
        for sleeper in asleep[0], loaded, waking:
            await until_one_ordinary_pod(kube, sleeper)
        assert "Traceback" not in await release.print_logs()

        async with ledger.loading(loaded.url):
            await release.helm("rollback", "1")
            await release.leader()
        ledger.assert_each_was_served_once()
        assert not await living_pods(kube, asleep[1])
        assert await asleep[1].complete() == 200
        await until_one_ordinary_pod(kube, asleep[1])
        assert eras(audit, release, earlier_leader) == ["earlier", "present", "earlier"]

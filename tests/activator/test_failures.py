"""Leaders and activators that come and go, and `maxConcurrency` through all of it."""

import asyncio
import signal
import socket
import subprocess

import pytest

from support.cluster import eventually
from support.proxying.rig import soon
from upswell.link.messages import SERVER_NAME
from upswell.sandbox.credentials import self_signed
from upswell.sandbox.processes import python_module


async def test_without_a_leader_it_serves_and_holds_and_the_next_leader_hears_of_it(own_rig, new_pod, connect):
    rig, pod = own_rig, await new_pod()
    nobody = f"127.0.0.1:{rig.fleet.free_port()}"
    activator = await rig.fleet.start("node-a", operators=[nobody, f"127.0.0.1:{rig.fleet.link_port}"])
    warm, gone = await rig.service(activator, pods=[pod.pod()]), await rig.service(activator, pods=[pod.pod()])
    asleep = await rig.service(activator)
    await rig.resign()
    await soon(lambda: "lost the link" in activator.log)
    held = (await connect(asleep)).send()
    assert await (await connect(warm)).send().status() == 200
    assert [(await activator.get(path))[0] for path in ("/healthz", "/readyz")] == [200, 200]
    assert await activator.metric("upswell_activator_linked") == 0

    await rig.lead(settle=False)
    await soon(rig.leader.available)
    assert "connection" not in (await (await connect(gone)).send().reply())[1]
    warm.publish()
    asleep.publish()
    await soon(lambda: asleep.wants)
    assert asleep.load.held == 1
    rig.leader.mark_synced()
    await asleep.change(pods=[pod.pod()])
    assert await held.status() == 200

    async def is_retired():
        return (await (await connect(gone)).send().reply())[1]["connection"] == "close"

    await eventually(is_retired, interval=0.25)
    assert "connection" not in (await (await connect(warm)).send().reply())[1]


async def test_it_is_unready_until_it_has_every_route_and_follows_a_new_certificate(own_rig):
    rig = own_rig
    await rig.resign()
    activator = await rig.fleet.start("node-a", wait="/healthz")
    self_signed(rig.fleet.certificates, SERVER_NAME)
    await rig.lead(settle=False)
    await soon(rig.leader.available)
    assert await activator.get("/readyz") == (503, "waiting for the operator's routes\n")
    rig.leader.mark_synced()
    await activator.until("/readyz")


async def test_its_token_goes_to_no_server_without_the_links_certificate(own_rig, tmp_path):
    rig = own_rig
    await rig.resign()
    trusted, rig.fleet.certificates = rig.fleet.certificates, tmp_path
    self_signed(tmp_path, SERVER_NAME)
    await rig.lead()
    rig.fleet.certificates = trusted
    activator = await rig.fleet.start("node-a", wait="/healthz")
    await soon(lambda: "self-signed certificate" in activator.log.replace("self signed", "self-signed"))
    assert rig.leader.available() == []


async def test_on_sigterm_it_finishes_what_it_holds_and_runs(own_rig, new_pod, connect):
    rig, pod = own_rig, await new_pod()
    activator = await rig.fleet.start("node-a", "--drain-seconds=3")
    warm, asleep = await rig.service(activator, pods=[pod.pod()]), await rig.service(activator)
    stream, idle, held = (await connect(warm)).send("/stream"), await connect(warm), (await connect(asleep)).send()
    await stream.read_until(b"first")
    await idle.send().reply()
    activator.process.send_signal(signal.SIGTERM)
    await soon(lambda: not rig.leader.available())
    late = await connect(warm)
    status, headers, _ = await late.send().reply()
    assert (status, headers["connection"]) == (200, "close")
    assert await activator.get("/readyz") == (503, "draining\n")
    assert await idle.rest() == b""
    await soon(lambda: not rig.leader.acknowledged(warm.id))

    asleep.activators = []
    await asleep.change(pods=[pod.pod()])
    assert await held.status() == 200
    assert activator.process.returncode is None
    pod.gate.set()
    await stream.read_until(b"last\n\n\r\n0\r\n\r\n")
    for connection in stream, held, late:
        connection.close()
    assert await asyncio.wait_for(activator.process.wait(), 30) == 0


async def test_a_restarted_activator_gets_its_routes_and_slots_back(own_rig, new_pod, connect):
    activator = await own_rig.fleet.start("node-a")
    service = await own_rig.service(activator, pods=[(await new_pod()).pod()], max_concurrency=1)
    assert await (await connect(service)).send().status() == 200
    await activator.process.stop()
    await service.until(complete=False)
    await activator.launch()
    await activator.until("/readyz")
    assert await (await connect(service)).send().status() == 200


async def test_thirteen_activators_share_one_slot(own_rig, new_pod, connect):
    pod, nodes = await new_pod(seconds=0.003), [f"node-{number}" for number in range(13)]
    activators = await own_rig.fleet.start_many(nodes)
    service = await own_rig.service(*activators, max_concurrency=1)
    connections = [(await connect(service, activators[number % 13])).send(f"/{number}") for number in range(100)]
    await service.until(held=100)
    assert sorted(node for node, _ in service.wants) == sorted(nodes)
    await service.change(pods=[pod.starting()])
    assert [await connection.status() for connection in connections] == [200] * 100
    assert (pod.peak, len(pod.paths)) == (1, 100)


async def test_a_new_leader_takes_no_slot_away_while_it_waits_for_an_activator(own_rig, new_pod, connect):
    rig, pod = own_rig, await new_pod()
    activator = await rig.fleet.start("node-a")
    service = await rig.service(activator, pods=[pod.pod()], max_concurrency=2)
    assert await (await connect(service)).send().status() == 200
    await rig.resign()
    await rig.lead(settle=False)
    silent = await rig.fleet.accounts.create("node-b")
    service.publish(earlier={each.uid: each.name for each in (activator, silent)})
    await soon(lambda: rig.leader.acknowledged(service.id) and rig.leader.gathered)
    for _ in range(2):
        (await connect(service)).send("/gate")
    await soon(lambda: pod.running == 2)


async def test_slots_are_not_granted_twice_across_a_lost_link_and_a_new_leader(own_rig, new_pod, connect):
    rig, pod = own_rig, await new_pod()
    cut_off, other = await rig.fleet.start_many(["node-a", "node-b"])
    service = await rig.service(cut_off, other, pods=[pod.pod()], max_concurrency=2)
    for _ in range(2):
        (await connect(service, cut_off)).send("/gate")
    await soon(lambda: pod.running == 2)

    cut_off.token_file.write_text("expired")
    await rig.resign()
    await rig.lead(settle=False)
    service.publish(earlier={each.uid: each.name for each in (cut_off, other)})
    rig.leader.mark_synced()
    waiting = (await connect(service, other)).send()
    await soon(lambda: rig.leader.gathered)
    await service.until(held=1, complete=False, concurrency=pytest.approx(1))
    assert len(pod.paths) == 2
    assert service.load.connections == {cut_off.uid: 1, other.uid: 1}

    await cut_off.process.stop()
    await soon(lambda: pod.running == 0)
    await rig.fleet.accounts.delete(cut_off)
    assert (await waiting.status(), pod.peak) == (200, 2)
    assert cut_off.uid not in service.load.connections


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--operator=nowhere"], 2, "--operator"),
        (["--host=node"], 2, "not an IP address"),
        (["--token-file=absent"], 1, "cannot read absent: No such file"),
        (["--ca-file=token"], 1, "--ca-file holds no PEM certificate"),
        (["--beacon-port={port}"], 1, "Address already in use; change --beacon-port"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags, code, message):
    self_signed(tmp_path)
    (tmp_path / "token").write_text("token")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        usual = f"--operator=127.0.0.1:{port}", "--host=127.0.0.1", "--token-file=token", "--ca-file=tls.crt"
        command = python_module("upswell", "activator", *usual, *(flag.format(port=port) for flag in flags))
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (code, True, False)

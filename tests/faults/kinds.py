"""The faults. Each returns when it has ended, with a check that it struck: one that missed is not counted."""

import asyncio
import contextlib
import json
import random
import signal
import time
from dataclasses import dataclass
from datetime import datetime

import psutil

from faults.operators import Replica
from faults.residents import STEADY_PODS, STEADY_STRATEGIES
from faults.rig import PATIENCE, Rig
from faults.tenant import Tenant
from support.cluster import eventually
from support.relay import failure
from upswell.kube.resources import PODS
from upswell.sandbox.cluster import API_SERVER, ETCD


@dataclass(frozen=True)
class Scene:
    rig: Rig
    tenant: Tenant
    leader: Replica
    others: list
    """The replicas that may be struck besides. A fault takes its own out of the list."""
    dice: random.Random
    seconds: float
    """How long the fault lasts, if it is one that lasts."""


async def restart_api_server(scene):
    await scene.rig.sandbox.stop(API_SERVER)
    await asyncio.sleep(scene.seconds / 2)
    await scene.rig.sandbox.start(API_SERVER)
    return lambda: True


async def cut_watches(scene):
    cut = 0
    for _ in range(4):
        await asyncio.sleep(scene.seconds / 4)
        cut += sum(relay.cut_watches() for relay in scene.rig.relays)
    return lambda: cut


async def stall_watches(scene):
    """The watches that are open by the end never speak again, as when a firewall has forgotten them."""
    stalled, end = 0, time.monotonic() + scene.seconds
    scene.tenant.stalls += 1
    while time.monotonic() < end:
        stalled += sum(relay.stall_watches() for relay in scene.rig.relays)
        await asyncio.sleep(0.25)
    return lambda: stalled


async def compact_etcd(scene):
    """While the watches are behind, so that they cannot pick up where they were."""
    relays = scene.rig.relays
    before = sum(relay.expired_watches for relay in relays)
    for relay in relays:
        relay.stall_watches()
    await asyncio.sleep(scene.seconds / 2)
    status = json.loads(await _etcdctl(scene.rig.sandbox, "endpoint", "status", "--write-out=json"))
    await _etcdctl(scene.rig.sandbox, "compaction", "--physical", str(status[0]["Status"]["header"]["revision"]))
    for relay in relays:
        relay.cut_watches()
    return lambda: sum(relay.expired_watches for relay in relays) > before


async def _etcdctl(sandbox, *arguments):
    flags = dict(it.split("=", 1) for it in psutil.Process(sandbox.processes[ETCD].pid).cmdline() if "=" in it)
    child = await asyncio.create_subprocess_exec(
        *(sandbox.program("etcdctl"), f"--endpoints={flags['--listen-client-urls']}", "--command-timeout=30s"),
        *(f"--cacert={flags['--trusted-ca-file']}", f"--cert={flags['--cert-file']}", f"--key={flags['--key-file']}"),
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output, errors = await child.communicate()
    assert child.returncode == 0 or b"has been compacted" in errors, errors
    return output


async def inject_429s(scene):
    async def throttle(_):
        return failure(429, Retry_After=str(scene.dice.randint(1, 3)))

    return await _spoil_calls(scene, throttle)


async def inject_500s(scene):
    async def fail(forward):
        if forward and scene.dice.random() < 0.5:
            await forward()  # It takes effect, and the caller cannot know.
        return failure(500)

    return await _spoil_calls(scene, fail)


async def _spoil_calls(scene, answer):
    share, end, spoiled = scene.dice.choice([0.3, 0.6, 1]), time.monotonic() + scene.seconds, []

    def in_front_of(earlier):
        async def intercept(request, forward):
            if time.monotonic() < end and scene.dice.random() < share:
                spoiled.append(request.path)
                return await answer(None if request.method == "GET" else forward)
            return await earlier(request, forward) if earlier else None

        return intercept

    for relay in scene.rig.relays:
        relay.intercept = in_front_of(relay.intercept)
    await asyncio.sleep(scene.seconds)
    return lambda: spoiled


async def kill_leader(scene):
    await asyncio.sleep(scene.dice.uniform(0, scene.seconds / 4))
    await scene.leader.kill()
    return lambda: True


async def kill_replica(scene):
    return await _end_one(scene, Replica.kill)


async def stop_replica(scene):
    """It hands its shards over, as in a rolling upgrade. One time in three it is the leader."""
    return await _end_one(scene, Replica.leave)


async def _end_one(scene, end):
    victim = next((it for it in scene.others if it is not scene.rig.veteran), None)
    if victim:
        scene.others.remove(victim)
        await asyncio.sleep(scene.dice.uniform(0, scene.seconds / 4))
        await end(victim)
    return lambda: victim


async def add_replica(scene):
    """The round ends once it has its share, or after a while if another fault keeps it from that."""
    newcomer = await scene.rig.join()
    with contextlib.suppress(AssertionError):
        await eventually(newcomer.shards, 10, interval=0.5)
    return lambda: True


async def freeze_replica(scene):
    await _freeze(scene.others.pop(), asyncio.sleep(scene.seconds))
    return lambda: True


async def freeze_leader(scene):
    """It wakes within its term, after it, or under a new leader."""
    await _freeze(scene.leader, asyncio.sleep(scene.seconds))
    return lambda: True


async def freeze_leader_until_replaced(scene):
    async def another_leads():
        return any([await it.leads() for it in scene.rig.living if it is not scene.leader and not it.is_frozen])

    await _freeze(scene.leader, eventually(another_leads, PATIENCE, interval=0.5))
    return lambda: True


async def _freeze(replica, wait):
    replica.process.send_signal(signal.SIGSTOP)
    replica.is_frozen = True
    try:
        await wait
    finally:
        replica.process.send_signal(signal.SIGCONT)
        replica.is_frozen = False


async def hang_metrics(scene):
    """All the pods of one steady workload, some of the other's, and the external endpoint."""
    tenant, hung = scene.tenant, []
    counts = STEADY_PODS, scene.dice.randrange(1, STEADY_PODS)
    for name, count in zip(scene.dice.sample(list(STEADY_STRATEGIES), 2), counts, strict=True):
        hung += (await tenant.listed(PODS, f"app={name}"))[:count]
    tenant.endpoint_answers.clear()
    for pod in hung:
        await tenant.annotate(pod, {"metrics-hang": "true"})
    await asyncio.sleep(scene.seconds + 5)  # Longer than the window, always.
    for pod in hung:
        await tenant.annotate(pod, {"metrics-hang": None})
    tenant.endpoint_answers.set()
    return lambda: hung


async def step_clock(scene):
    """Two replicas' clocks jump in opposite directions, then swap, and then are put right."""
    began, replicas = time.time(), scene.rig.living
    step = scene.dice.choice([90, 3600, 30 * 86400])
    for offsets in (step, -step), (-step, step):
        for replica, offset in zip(replicas, offsets, strict=False):
            replica.set_clock(offset)
        await asyncio.sleep(3 + scene.seconds / 4)
    for replica in replicas:
        replica.set_clock(0)

    def shows_in_the_lease():
        renewals = (it for it in scene.rig.audit.writes(began) if it.resource == "leases" and it.body)
        errors = (datetime.fromisoformat(it.body["spec"]["renewTime"]).timestamp() - it.time for it in renewals)
        return any(abs(error) > 60 for error in errors)

    return shows_in_the_lease

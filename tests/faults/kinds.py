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
class FaultContext:
    rig: Rig
    tenant: Tenant
    leader: Replica
    others: list
    """The replicas that may be struck besides. A fault takes its own out of the list."""
    dice: random.Random
    seconds: float
    """How long the fault lasts, if it is one that lasts."""


async def restart_api_server(context):
    await context.rig.sandbox.stop(API_SERVER)
    await asyncio.sleep(context.seconds / 2)
    await context.rig.sandbox.start(API_SERVER)
    return lambda: True


async def cut_watches(context):
    cut = 0
    for _ in range(4):
        await asyncio.sleep(context.seconds / 4)
        cut += sum(relay.cut_watches() for relay in context.rig.relays)
    return lambda: cut


async def stall_watches(context):
    """The watches that are open by the end never speak again, as when a firewall has forgotten them."""
    stalled, end = 0, time.monotonic() + context.seconds
    context.tenant.stalls += 1
    while time.monotonic() < end:
        stalled += sum(relay.stall_watches() for relay in context.rig.relays)
        await asyncio.sleep(0.25)
    return lambda: stalled


async def compact_etcd(context):
    """While the watches are behind, so that they cannot pick up where they were."""
    relays = context.rig.relays
    before = sum(relay.expired_watches for relay in relays)
    for relay in relays:
        relay.stall_watches()
    await asyncio.sleep(context.seconds / 2)
    status = json.loads(await _etcdctl(context.rig.sandbox, "endpoint", "status", "--write-out=json"))
    await _etcdctl(context.rig.sandbox, "compaction", "--physical", str(status[0]["Status"]["header"]["revision"]))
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


async def inject_429s(context):
    async def throttle(_):
        return failure(429, Retry_After=str(context.dice.randint(1, 3)))

    return await _spoil_calls(context, throttle)


async def inject_500s(context):
    async def fail(forward):
        if forward and context.dice.random() < 0.5:
            await forward()  # It takes effect, and the caller cannot know.
        return failure(500)

    return await _spoil_calls(context, fail)


async def _spoil_calls(context, answer):
    share, end, spoiled = context.dice.choice([0.3, 0.6, 1]), time.monotonic() + context.seconds, []

    def in_front_of(earlier):
        async def intercept(request, forward):
            if time.monotonic() < end and context.dice.random() < share:
                spoiled.append(request.path)
                return await answer(None if request.method == "GET" else forward)
            return await earlier(request, forward) if earlier else None

        return intercept

    for relay in context.rig.relays:
        relay.intercept = in_front_of(relay.intercept)
    await asyncio.sleep(context.seconds)
    return lambda: spoiled


async def kill_leader(context):
    await asyncio.sleep(context.dice.uniform(0, context.seconds / 4))
    await context.leader.kill()
    return lambda: True


async def kill_replica(context):
    return await _end_one(context, Replica.kill)


async def stop_replica(context):
    """It hands its shards over, as in a rolling upgrade. One time in three it is the leader."""
    return await _end_one(context, Replica.leave)


async def _end_one(context, end):
    victim = next((it for it in context.others if it is not context.rig.veteran), None)
    if victim:
        context.others.remove(victim)
        await asyncio.sleep(context.dice.uniform(0, context.seconds / 4))
        await end(victim)
    return lambda: victim


async def add_replica(context):
    """The round ends once it has its share, or after a while if another fault keeps it from that."""
    newcomer = await context.rig.join()
    with contextlib.suppress(AssertionError):
        await eventually(newcomer.shards, 10, interval=0.5)
    return lambda: True


async def freeze_replica(context):
    await _freeze(context.others.pop(), asyncio.sleep(context.seconds))
    return lambda: True


async def freeze_leader(context):
    """It wakes within its term, after it, or under a new leader."""
    await _freeze(context.leader, asyncio.sleep(context.seconds))
    return lambda: True


async def freeze_leader_until_replaced(context):
    async def another_leads():
        return any([await it.leads() for it in context.rig.living if it is not context.leader and not it.is_frozen])

    await _freeze(context.leader, eventually(another_leads, PATIENCE, interval=0.5))
    return lambda: True


async def _freeze(replica, wait):
    replica.process.send_signal(signal.SIGSTOP)
    replica.is_frozen = True
    try:
        await wait
    finally:
        replica.process.send_signal(signal.SIGCONT)
        replica.is_frozen = False


async def hang_metrics(context):
    """All the pods of one steady workload, some of the other's, and the external endpoint."""
    tenant, hung = context.tenant, []
    counts = STEADY_PODS, context.dice.randrange(1, STEADY_PODS)
    for name, count in zip(context.dice.sample(list(STEADY_STRATEGIES), 2), counts, strict=True):
        hung += (await tenant.listed(PODS, f"app={name}"))[:count]
    tenant.endpoint_answers.clear()
    for pod in hung:
        await tenant.annotate(pod, {"metrics-hang": "true"})
    await asyncio.sleep(context.seconds + 5)  # Longer than the window, always.
    for pod in hung:
        await tenant.annotate(pod, {"metrics-hang": None})
    tenant.endpoint_answers.set()
    return lambda: hung


async def step_clock(context):
    """Two replicas' clocks jump in opposite directions, then swap, and then are put right."""
    began, replicas = time.time(), context.rig.living
    step = context.dice.choice([90, 3600, 30 * 86400])
    for offsets in (step, -step), (-step, step):
        for replica, offset in zip(replicas, offsets, strict=False):
            replica.set_clock(offset)
        await asyncio.sleep(3 + context.seconds / 4)
    for replica in replicas:
        replica.set_clock(0)

    def shows_in_the_lease():
        renewals = (it for it in context.rig.audit.writes(began) if it.resource == "leases" and it.body)
        errors = (datetime.fromisoformat(it.body["spec"]["renewTime"]).timestamp() - it.time for it in renewals)
        return any(abs(error) > 60 for error in errors)

    return shows_in_the_lease

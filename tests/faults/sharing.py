"""Two CapacityPools through each spell of faults: one that three members contend for, and one with a lone member.

The nodes have far more than either limit, so only Upswell keeps the members within it.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict

from faults.churn import request
from faults.rig import PATIENCE
from faults.tenant import POOLED, TARGET, workload
from support.cluster import eventually
from support.specs import activator_source
from support.stored_pools import asking_for, capacity_pool
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, ENDPOINT_SLICES, NODES, PODS, SERVICES

CONTENDED, CALM = "example.com/contended", "example.com/calm"
LIMITS = {CONTENDED: 5, CALM: 2}
FLOOR = 2
FLOORED, SWINGING, SLEEPER, LONE, OUTSIDER = (f"pool-{it}" for it in ("floor", "swing", "sleeper", "lone", "outsider"))
MEMBERS = {CONTENDED: (FLOORED, SWINGING, SLEEPER), CALM: (LONE,)}
_FIRST_COUNTS = {FLOORED: FLOOR, SWINGING: 1, SLEEPER: 0, LONE: LIMITS[CALM], OUTSIDER: 1}
_WITNESS = "witness"
_PER_NODE = "20"
_WAIT_SECONDS = 60


def by_workload(pods):
    """The pods that hold their resource, which those that are being deleted still do."""
    held = defaultdict(list)
    for pod in pods:
        if pod["spec"].get("nodeName") and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            held[pod["metadata"]["labels"]["app"]].append(pod["metadata"])
    return held


def violations(held, first):
    """`held` is from one consistent list, and `first` from before the faults."""
    for resource, members in MEMBERS.items():
        if len(pods := [pod for name in members for pod in held[name]]) > LIMITS[resource]:
            names = ", ".join(pod["name"] + " (stopping)" * ("deletionTimestamp" in pod) for pod in pods)
            yield f"the pool of {resource} has a limit of {LIMITS[resource]}, and the pods {names}"
    staying = {name: {it["uid"] for it in held[name] if "deletionTimestamp" not in it} for name in _FIRST_COUNTS}
    if len(staying[FLOORED]) < FLOOR:
        yield f"{FLOORED} was left with {len(staying[FLOORED])} pods, below its minReplicas of {FLOOR}"
    for name, why in (OUTSIDER, "it is in no pool"), (LONE, "its demand is steady and it has no rival"):
        for pod in first[name]:
            if pod["uid"] not in staying[name]:
                yield f"{name} lost the pod {pod['name']}, though {why}"


class Sharing:
    def __init__(self, tenant, kube, seed, note):
        self._tenant, self._kube, self._note = tenant.within(POOLED), kube, note
        self._dice = random.Random(f"{seed} pools")
        self._answers, self._yields, self._longest_wait = Counter(), {}, 0
        self._held = {}

    def report(self):
        yields = Counter(self._yields.values())
        return {"yields": dict(yields), "answers": dict(self._answers), "final_wait_s": round(self._longest_wait, 1)}

    async def start(self, ending):
        """Returns its task once the pools are being divided. Until the operator knows of a pool, it has no limit."""
        await self._move_in()
        return asyncio.create_task(self._share_pools(ending, await self._look()))

    async def _move_in(self):
        tenant, kube, amounts = self._tenant, self._kube, dict.fromkeys(LIMITS, _PER_NODE)
        for node in (await kube.get(NODES.path()))["items"]:
            status = {"capacity": amounts, "allocatable": amounts}
            await kube.patch(NODES.path(None, node["metadata"]["name"], "status"), {"status": status})
        # Both are in the oldest one's shard, and within one second the name says which that is.
        for resource, limit in sorted(LIMITS.items()):
            spec = {"resource": resource, "namespaces": [POOLED], "limit": limit, "minHold": "2s"}
            await kube.create(CAPACITY_POOLS.path(), capacity_pool(_name_of(resource), **spec))
        for name, count in _FIRST_COUNTS.items():
            await tenant.create(DEPLOYMENTS, asking_for(CALM if name == LONE else CONTENDED, workload(name, count)))
        ports = [{"name": "http", "port": 80, "targetPort": "http"}]
        await tenant.create(SERVICES, {"metadata": {"name": SLEEPER}, "spec": {"ports": ports}})
        await tenant.autoscale(FLOORED, tenant.external(FLOORED, TARGET), FLOOR, 6)
        await tenant.autoscale(SWINGING, tenant.external(SWINGING, TARGET), 0, 6)
        await tenant.autoscale(LONE, tenant.external(LONE, 4 * TARGET), 1, 6, needed=LIMITS[CALM])
        # Only a yield puts it back to sleep.
        activation = {"service": SLEEPER, "idleAfter": "1h", "holdTimeout": f"{_WAIT_SECONDS}s"}
        await tenant.autoscale(SLEEPER, activator_source(target=2), 0, 2, activation=activation)

        async def are_divided():
            held = await self._look()
            assert all(len(held[name]) >= count for name, count in _FIRST_COUNTS.items())
            return all([len((await self._status(it))["members"]) == len(MEMBERS[it]) for it in LIMITS])

        await eventually(are_divided, PATIENCE, interval=0.25)

    async def _share_pools(self, ending, first):
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(self._keep_watch(first))
            demand = tasks.create_task(self._swing()), tasks.create_task(self._keep_calling())
            await ending.wait()
            for task in demand:
                task.cancel()
            await self._check_that_a_waiting_member_is_served()
            watch.cancel()
        for name in *_FIRST_COUNTS, _WITNESS:
            await self._tenant.delete(name, DEPLOYMENTS, AUTOSCALERS, SERVICES)
        for resource in LIMITS:
            await self._kube.delete(CAPACITY_POOLS.path(name=_name_of(resource)))

    async def _look(self):
        self._held = by_workload(await self._tenant.listed(PODS, f"app in ({','.join(_FIRST_COUNTS)})"))
        return self._held

    async def _status(self, resource):
        return (await self._tenant.pool(_name_of(resource)))["status"]

    async def _keep_watch(self, first):
        while True:
            self._note(violations(await self._look(), first))
            await self._count_yields()
            await asyncio.sleep(0.25)

    async def _count_yields(self):
        for entry in (await self._status(CONTENDED)).get("recentYields", ()):
            self._yields[str(entry)] = entry["cause"]

    async def _swing(self):
        while True:
            self._tenant.totals[self._dice.choice([FLOORED, SWINGING])] = TARGET * self._dice.choice([0, 1, 6, 6])
            await asyncio.sleep(self._dice.uniform(1, 5))

    async def _keep_calling(self):
        while True:
            await self._call(patience=10)
            await asyncio.sleep(self._dice.uniform(1, 15))

    async def _call(self, patience):
        slices = await self._tenant.listed(ENDPOINT_SLICES, f"{SERVICE_NAME}={SLEEPER},{MANAGED_BY}={US}")
        addresses = [
            f"{it['addresses'][0]}:{of['ports'][0]['port']}" for of in slices for it in of.get("endpoints") or ()
        ]
        answer = await request(self._dice.choice(addresses), patience) if addresses else "no endpoint"
        self._answers[answer] += 1
        return answer

    async def _has_kubernetes_caught_up(self):
        """Deployments' and ReplicaSets' controllers each have watches of their own, and only a new pod proves both."""
        await self._tenant.create(DEPLOYMENTS, workload(_WITNESS))
        return await self._tenant.listed(PODS, f"app={_WITNESS}")

    async def _check_that_a_waiting_member_is_served(self):
        self._tenant.totals |= dict.fromkeys((FLOORED, SWINGING), 6 * TARGET)

        def is_full_without_the_sleeper():
            return len(self._held[FLOORED] + self._held[SWINGING]) >= LIMITS[CONTENDED] and not self._held[SLEEPER]

        # After a restart of the API server, kube-controller-manager can take over a minute to act on any count.
        await eventually(self._has_kubernetes_caught_up, 2 * PATIENCE, interval=0.25)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not is_full_without_the_sleeper():
            if time.monotonic() > deadline:
                self._note(
                    [f"after the faults, the busy members never filled the pool: {await self._status(CONTENDED)}"]
                )
                return
            await asyncio.sleep(0.1)
        began = time.monotonic()
        if (answer := await self._call(patience=_WAIT_SECONDS)) != "200":
            self._note([f"after the faults, a waiting member got no pod ({answer}): {await self._status(CONTENDED)}"])
        self._longest_wait = max(self._longest_wait, time.monotonic() - began)


def _name_of(resource):
    return resource.rpartition("/")[2]

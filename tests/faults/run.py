"""One run: a baseline, then spells of faults under churn, each with a return to rest."""

import asyncio
import dataclasses
import itertools
import random
import time
import traceback
from collections import Counter

from faults import checks, kinds, release_checks
from faults.checks import Usage
from faults.churn import Churn
from faults.plans import OF_THE_LEADER
from faults.releases import Releases
from faults.residents import Residents
from faults.rig import GPUS_PER_NODE, PATIENCE, Rig
from faults.sharing import Sharing
from faults.tenant import NAMESPACE, POOLED, Tenant
from support.cluster import eventually
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, ENDPOINT_SLICES, PODS, REVISION_SETS, SERVICES

_LONGEST_RETENTION = 600
"""The operator remembers a deleted workload and a freed port for this long, and a longer spell leaves more of them."""


async def run(spells, seed, folder, *, calm_seconds):
    """A spell is a series of rounds. Logs go to `folder`. It goes on after a violation, to show them all."""
    async with Rig(folder) as rig, Tenant(rig.kube).serving() as tenant:
        return await _Run(rig, tenant, seed).through(spells, calm_seconds)


class _Run:
    def __init__(self, rig, tenant, seed):
        self._rig, self._tenant, self._seed = rig, tenant, seed
        self._residents, self._churn = Residents(tenant), Churn(tenant, seed)
        self._releases, self._watch = Releases(tenant, self._churn, seed), release_checks.ReleaseWatch()
        self._struck = Counter()
        self._violations = {}
        self._slowest = 0
        self._sharing = Sharing(tenant, rig.kube, seed, self._note)
        self._rounds = itertools.count()
        self._rests = []
        """The usage at the start, and after each spell."""

    async def through(self, spells, calm_seconds):
        _say("started")
        tasks = [asyncio.create_task(self._keep_watch())]
        try:
            await self._residents.move_in()
            await self._probe("the start")
            # The later rests follow a hand-over too, and its first use is no leak.
            await self._rig.resize()
            await self._probe("the first joins")
            await self._leave_the_veteran_alone()
            await asyncio.sleep(calm_seconds)
            await self._record_rest()
            for rounds in spells:
                await self._rig.resize()
                began = time.time()
                tasks += (activities := [*self._churn.start(), *self._releases.start()])
                steps, answers = self._releases.steps.copy(), self._releases.answers.copy()
                await self._until_a_sleeper_answers()
                answered = self._churn.answers["200"]
                tasks.append(await self._sharing.start(self._churn.ending))
                activities.append(tasks[-1])
                for faults in rounds:
                    await self._round(next(self._rounds), faults)
                await self._come_to_rest(activities)
                self._note(checks.activity(self._rig.audit.writes(began), self._churn.answers["200"] - answered))
                self._note(release_checks.activity(self._releases.steps - steps, self._releases.answers - answers))
                self._note(checks.standby(self._churn.standby_answers))
                await self._leave_the_veteran_alone()
                await asyncio.sleep(calm_seconds)
                await self._look_for_leaks()
                await self._record_rest()
        except Exception:
            self._note([f"the run broke off: {traceback.format_exc()}"])
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        self._note(f"the suite failed: {result!r}" for result in results if isinstance(result, Exception))
        return self._report()

    def _note(self, violations):
        for violation in violations:
            if violation not in self._violations:
                self._violations[violation] = None
                _say(f"VIOLATION: {violation}")

    async def _keep_watch(self):
        while True:
            sets, pods = await self._tenant.listed(REVISION_SETS), await self._tenant.listed(PODS)
            self._note(checks.room(pods, GPUS_PER_NODE))
            self._note(self._watch.look(sets, pods))
            await asyncio.sleep(0.5)

    async def _until_a_sleeper_answers(self):
        before = self._churn.answers["200"]
        await eventually(lambda: self._churn.answers["200"] > before, PATIENCE)

    async def _round(self, number, faults):
        rig = self._rig
        while (leader := await rig.leader()) is rig.veteran and kinds.kill_leader in faults:
            await self._round(number, {kinds.freeze_leader_until_replaced: 0})
        names = " + ".join(kind.__name__ for kind in faults)
        _say(f"{names}, with {leader.name} leading")
        spared = leader if any(kind in OF_THE_LEADER for kind in faults) else None
        others = [it for it in rig.living if it is not spared]
        random.Random(f"{self._seed} {number}").shuffle(others)
        contexts = {
            kind: kinds.FaultContext(
                rig, self._tenant, leader, others, random.Random(f"{self._seed} {number} {kind.__name__}"), span
            )
            for kind, span in faults.items()
        }
        proofs = await asyncio.gather(*(kind(context) for kind, context in contexts.items()))
        for relay in rig.relays:
            relay.intercept = None
        await asyncio.gather(self._probe(f"{names} (round {number + 1})"), rig.resize())
        for kind, has_struck in zip(faults, proofs, strict=True):
            if has_struck():
                self._struck[kind.__name__] += 1
            else:
                _say(f"  {kind.__name__} met nothing to strike, and is not counted")
        for process in rig.processes:
            process.require_running()
        _say(f"  {await rig.usage()}")
        _say(f"  the RevisionSet's steps so far: {dict(self._releases.steps)}")

    async def _probe(self, after):
        delays = await self._residents.probe()
        self._note(checks.resumption(after, delays))
        self._slowest = max(self._slowest, *(seconds or 0 for seconds in delays.values()))
        _say("  decisions after " + " and ".join("never" if it is None else f"{it:.1f} s" for it in delays.values()))

    async def _record_rest(self):
        """Tasks and sockets come and go with each scrape, so this is the most of a few looks."""
        await self._rig.leader()
        looks = []
        for _ in range(8):
            looks.append(await self._rig.usage())
            await asyncio.sleep(0.13)
        self._rests.append(Usage.across(max, looks))
        _say(f"at rest: {self._rests[-1]}")

    async def _come_to_rest(self, activities):
        _say("coming to rest")
        self._churn.ending.set()
        # A whole move may remain once kube-controller-manager has recovered, which can take over a minute.
        _, stuck = await asyncio.wait(activities, timeout=2 * PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while left := await self._leftovers():
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.5)
        self._note(left)
        self._note(f"{task.get_coro().__name__} never ended" for task in stuck)
        for body in await self._tenant.listed(REVISION_SETS):
            _say(f"  {body['metadata']['name']} is stuck at {body.get('status')}")

    async def _leftovers(self):
        listed = self._tenant.listed
        objects = {it.plural: await listed(it) for it in (PODS, DEPLOYMENTS, AUTOSCALERS, SERVICES)}
        return [
            *checks.leftovers(objects[PODS.plural], await listed(ENDPOINT_SLICES)),
            *release_checks.leftovers(objects),
        ]

    async def _leave_the_veteran_alone(self):
        """As it was when the baseline was taken."""
        await self._rig.resize(1)
        await self._rig.leader()
        await self._probe("a clean hand-over")

    async def _look_for_leaks(self):
        rig, deadline = self._rig, time.monotonic() + _LONGEST_RETENTION
        least = await rig.usage()
        while any(checks.leaks(self._rests, least)) and time.monotonic() < deadline:
            await asyncio.sleep(0.37)
            least = Usage.across(min, [least, await rig.usage()])
        self._note(checks.leaks(self._rests, least))

    def _report(self):
        rig = self._rig
        names = {replica.credential: replica.name for replica in rig.replicas}
        writes = [dataclasses.replace(call, credential=names[call.credential]) for call in rig.audit.writes(0)]
        self._note(
            checks.counts([*rig.audit.scalings(NAMESPACE), *rig.audit.scalings(POOLED)], self._tenant.allowed_counts)
        )
        self._note(checks.writers(writes))
        for process in {*rig.processes, *(replica.process for replica in rig.replicas)}:
            self._note(checks.mishaps(process.name, process.log_text()))
        return {
            "faults": self._struck.total(),
            "violations": len(self._violations),
            "seed": self._seed,
            "kinds": dict(self._struck),
            "pools": self._sharing.report(),
            "slowest_resumption_s": round(self._slowest, 1),
            "at_rest": [dataclasses.asdict(usage) for usage in self._rests],
            "writes": dict(Counter(call.resource for call in writes if 200 <= call.status < 300)),
            "shard_claims": sum(
                "-shard-" in it.name and bool(it.body["spec"].get("holderIdentity"))
                for it in writes
                if it.status < 300 and it.resource == "leases"
            ),
            "answers": dict(self._churn.answers),
            "standby_answers": dict(self._churn.standby_answers),
            "revision_set": {
                "steps": dict(self._releases.steps),
                "most_pods": self._watch.most_pods,
                "answers": dict(self._releases.answers),
            },
        }


def _say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)

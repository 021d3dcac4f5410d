"""A small model of a cluster for the rollout: pods take time to start and stop, and there may be few GPUs."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from upswell.api.revision_set import RevisionSetSpec
from upswell.revisions.canary import Tally
from upswell.revisions.model import Observed, Record, Revision, Stored
from upswell.revisions.rollout import Rollout

TICK = 0.5


@dataclass
class Version:
    startup: float = 10
    failure_rate: float = 0
    crashes: bool = False
    gpus: int = 1
    pods: list = field(default_factory=list)
    """When each got its node, or None while it is pending."""
    stopping: list = field(default_factory=list)
    totals: list = field(default_factory=lambda: [0.0, 0.0, 0.0])
    held: float = 0
    refusal: tuple | None = None
    """When a quota first refused its pod, and when its ReplicaSet tries again."""

    def ready(self, now):
        return 0 if self.crashes else sum(at is not None and now - at >= self.startup for at in self.pods)

    @property
    def placed(self):
        return sum(at is not None for at in self.pods)


class World:
    def __init__(self, need=8, rps=100, gpus=math.inf, most=1000, least=0, **spec):
        self.need, self.rps, self.gpus, self.most, self.now = need, rps, gpus, most, 0.0
        self.least, self.tagged, self.noise, self.is_load_known, self.is_external = least, (), lambda: 1, True, False
        self.stop_seconds, self.is_quota, self.has_standby = 2, False, False
        self.spec = RevisionSetSpec.model_validate({"template": {}, **spec})
        self.versions = {"v1": Version(pods=[-math.inf] * min(max(least, need), most, gpus))}
        self.wanted, self.latest = {"v1": 100}, "v1"
        self.stored = Stored(traffic={"v1": 100}, records={"v1": Record(wanted=100, started=True)})
        self.peak, self.longest_hold, self.splits, self.failed = 0, 0, [], defaultdict(float)
        self._held_since, self.plan = None, None
        self.new_leader()
        self.run(5)

    def new_leader(self):
        self.rollout, self.bounds = Rollout(), {}

    def ship(self, name, wanted=None, **version):
        self.versions[name], self.latest, self.wanted = Version(**version), name, wanted or {name: 100}

    def settle(self, limit=1500, each=lambda: None):
        began = self.now
        self.run(2)
        while self.plan.waiting_for:
            assert self.now - began < limit, (self.plan, self.counts)
            self.tick()
            each()
        return self.now - began

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.tick()

    @property
    def counts(self):
        return {name: len(version.pods) for name, version in self.versions.items() if version.pods}

    def rejection(self, name):
        return self.stored.records[name].rejected

    def tick(self):
        self.now += TICK
        self._serve()
        revisions = {name: self._observe(name, version) for name, version in self.versions.items()}
        observed = Observed(
            spec=self.spec,
            revisions=revisions,
            wanted=self.wanted,
            latest=self.latest,
            made=frozenset(revisions),
            tagged=frozenset(self.tagged),
        )
        self.plan = self.rollout.step(self.stored, observed, self.now)
        if self.plan.stored.traffic != self.stored.traffic:
            self.splits.append(dict(self.plan.stored.traffic))
        self.stored = self.plan.stored
        self.bounds |= self.plan.bounds
        assert sum(self.stored.traffic.values()) == 100
        for name, version in self.versions.items():
            self._scale(name, version)
        self._schedule()
        self.peak = max(self.peak, sum(len(it.pods) + len(it.stopping) for it in self.versions.values()))

    def _serve(self):
        for name, version in self.versions.items():
            arrived = self.rps * TICK * self.stored.traffic.get(name, 0) / 100
            version.totals[0] += arrived
            version.held = version.held + arrived if name in self.stored.traffic else 0
            if version.ready(self.now):
                answered, version.held = version.held, 0
                version.totals[1] += answered * (1 - version.failure_rate)
                version.totals[2] += answered * version.failure_rate
                self.failed[name] += answered * version.failure_rate
        is_holding = any(version.held for version in self.versions.values())
        self._held_since = (self._held_since or self.now) if is_holding else None
        self.longest_hold = max(self.longest_hold, self.now - (self._held_since or self.now))

    def _observe(self, name, version):
        ready, has_crashed = version.ready(self.now), any(at is not None and self.now - at > 5 for at in version.pods)
        percent = self.stored.traffic.get(name, 0)
        return Revision(
            replicas=len(version.pods),
            pods=version.placed if self.is_quota else len(version.pods),
            placed=version.placed,
            ready=ready,
            serving=ready,
            stopping=len(version.stopping),
            min_replicas=self.least,
            max_replicas=self.most,
            load=self.noise() * self.need * percent / 100 if self.is_load_known and not self.is_external else 0,
            external_load=self.need if self.is_external else None,
            is_load_known=self.is_load_known,
            unreached=None if ready else "no pod",
            trouble="CrashLoopBackOff" if version.crashes and has_crashed else None,
            no_room="Insufficient gpu" if None in version.pods else None,
            has_standby=self.has_standby,
            held=math.ceil(version.held),
            is_active=bool(self.rps),
            tally=Tally(*map(math.floor, version.totals)),
        )

    def _scale(self, name, version):
        if name not in self.bounds:
            return
        percent = 100 if self.is_external else self.stored.traffic.get(name, 0)
        awake = int((name in self.tagged or self.has_standby) and bool(version.pods))
        count = min(self.most, max(awake, math.ceil(self.need * percent / 100)))
        if bounds := self.bounds[name]:
            count = max(bounds.least, min(count, math.inf if bounds.most is None else bounds.most))
        else:
            count = max(self.least, count)
        version.pods.sort(key=lambda at: math.inf if at is None else at)
        version.stopping += [self.now + self.stop_seconds for at in version.pods[count:] if at is not None]
        version.stopping = [at for at in version.stopping if at > self.now]
        version.pods = version.pods[:count] + [None] * (count - len(version.pods))

    def _schedule(self):
        free = self.gpus - sum((it.placed + len(it.stopping)) * it.gpus for it in self.versions.values())
        for version in self.versions.values():  # Old ones first, which is the worse case for a move.
            if self.is_quota and not self._tries_again(version):
                continue
            for index, at in enumerate(version.pods):
                if at is None and free >= version.gpus:
                    version.pods[index], free = self.now, free - version.gpus

    def _tries_again(self, version):
        if None not in version.pods:
            version.refusal = None
            return False
        since, retry_at = version.refusal or (self.now, self.now)
        if self.now >= retry_at:
            version.refusal = since, self.now + max(TICK, self.now - since)
        return self.now >= retry_at

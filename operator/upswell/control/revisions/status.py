"""A RevisionSet's status, which is also where its rollout is stored."""

import time
from collections.abc import Mapping

from upswell.api.clock import timestamp
from upswell.api.draft import without_nulls
from upswell.api.revision_set import RevisionSetSpec
from upswell.cache.revision_sets import RevisionSet
from upswell.kube.client import Json
from upswell.revisions.model import Move, Plan, Record, Stored
from upswell.runtime import conditions
from upswell.runtime.conditions import MOVING, Condition

_MOVE_SETTINGS = {"max_surge", "swap_after", "progress_deadline", "auto_rollback"}


def read_stored(revision_set: RevisionSet) -> Stored:
    status = revision_set.status
    records = {
        it["name"]: Record(wanted=it.get("wanted", 0), started=it.get("started", False), rejected=it.get("rejected"))
        for it in status.get("revisions", ())
    }
    move = Move(need=status["move"].get("neededPods", 0), room=status["move"].get("room")) if "move" in status else None
    return Stored(traffic=revision_set.traffic, records=records, previous=status.get("previousRevision"), move=move)


def stored_fields(stored: Stored, tags: Mapping[str, str]) -> Json:
    """A revision's first tag shares the entry of its percentage."""
    traffic: list[Json] = [{"revision": name, "percent": percent} for name, percent in stored.traffic.items()]
    for tag, name in tags.items():
        entry = next((it for it in traffic if it["revision"] == name and "tag" not in it), None)
        if entry is None:
            traffic.append(entry := {"revision": name, "percent": 0})
        entry["tag"] = tag
    revisions = [
        without_nulls({"name": name, "wanted": it.wanted, "started": it.started, "rejected": it.rejected})
        for name, it in stored.records.items()
    ]
    move = stored.move and without_nulls({"neededPods": round(stored.move.need, 3), "room": stored.move.room})
    return {
        "previousRevision": stored.previous,
        "split": describe(stored.traffic) or "none",
        "traffic": traffic,
        "revisions": revisions,
        "move": move,
    }


def settings_fields(spec: RevisionSetSpec) -> Json:
    """They are stored so that a move goes on under them while the spec is invalid, whichever replica owns it."""
    return {"moveSettings": spec.model_dump(mode="json", by_alias=True, include=_MOVE_SETTINGS)}


def read_settings(revision_set: RevisionSet) -> RevisionSetSpec:
    """Only the settings of a move are the last valid spec's. What it asked for is in the stored records."""
    return RevisionSetSpec.model_validate({"template": {}, **revision_set.status.get("moveSettings", {})})


def describe(traffic: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {percent}%" for name, percent in traffic.items())


def ready(plan: Plan, tags: Mapping[str, str], outage: Condition | None) -> Condition:
    """The first thing that keeps the split from being as the spec asks."""
    stored = plan.stored
    for name, record in stored.records.items():
        if record.rejected and (record.wanted or (name in tags.values() and not record.started)):
            advice = "ship another revision, run upswell rollback, or overrule this with autoRollback: false"
            return Condition(False, "RevisionRejected", f"{name} was rejected, since {record.rejected}; {advice}")
    for name, cause in plan.failing.items():
        return Condition(False, "RevisionFailing", f"{name} has no pod that can serve: {cause}")
    if outage and not (outage.reason == MOVING and plan.waiting_for):
        return outage
    if plan.waiting_for:
        return Condition(False, MOVING, f"waiting for {plan.waiting_for}")
    return Condition(True, "Serving", f"the traffic goes to {describe(stored.traffic)}")


def condition_list(revision_set: RevisionSet, generation: int, is_ready: Condition, valid: Condition) -> list[Json]:
    return conditions.to_json(
        {conditions.READY: is_ready, conditions.VALID_SPEC: valid},
        revision_set.status.get("conditions", ()),
        generation=generation,
        now=timestamp(time.time()),
    )

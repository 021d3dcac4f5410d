"""Each check of the fault suite passes a sound history, and fails one that breaks its invariant."""

import itertools
from dataclasses import fields, replace

import pytest

from e2e.audit import Call
from faults import checks, kinds, plans
from faults.checks import GPU, AllowedCounts, Usage
from upswell.cache.slices import MANAGED_BY, US

PROMISES = {"moving": AllowedCounts(2, 5), "steady": AllowedCounts(1, 8, needed=4), "sleeper": AllowedCounts(0, 2)}
BASELINE = Usage(**{field.name: 100 for field in fields(Usage)})


def call(resource, by="a", at=0, status=200, verb="update", body=None):
    return Call(at, "", by, verb, resource, "default", status, False, body or {})


def scaling(name, replicas):
    """The API server leaves a zero out."""
    return call(
        "deployments/scale", body={"metadata": {"name": name}, "spec": {"replicas": replicas} if replicas else {}}
    )


def pod(node=None, gpus=0, phase="Running", owner="ReplicaSet", **metadata):
    container = {"resources": {"limits": {GPU: str(gpus)}} if gpus else {}}
    return {
        "metadata": {"name": "p", "ownerReferences": [{"kind": owner}], **metadata},
        "spec": {"containers": [container], **({"nodeName": node} if node else {})},
        "status": {"phase": phase},
    }


def test_counts_at_their_bounds_pass():
    history = [scaling("moving", 5), scaling("moving", 2), scaling("steady", 4), scaling("sleeper", 0)]
    assert not list(checks.counts(history, PROMISES))


def test_every_count_out_of_bounds_or_under_a_steady_load_is_reported():
    history = [scaling("moving", 6), scaling("moving", 0), scaling("steady", 3)]
    assert list(checks.counts(history, PROMISES)) == [
        "moving was scaled to 6, outside 2 to 5",
        "moving was scaled to 0, outside 2 to 5",
        "steady fell to 3, though its load called for 4",
    ]


def lease(name, by, at, holder=None, status=200):
    written = call("leases", by, at, status, body={"spec": {"holderIdentity": by if holder is None else holder}})
    return replace(written, name=f"upswell{name}")


LEASES = [
    *(lease("-replica-0", "a", 1), lease("", "a", 1), lease("-shard-0", "a", 2), lease("-shard-1", "a", 2)),
    *(lease("-replica-1", "b", 5), lease("-shard-1", "a", 6, holder=""), lease("-shard-1", "b", 7)),
    lease("-shard-0", "b", 10, status=409),
    *(lease("-replica-0", "b", 20, holder=""), lease("-shard-0", "b", 21), lease("", "b", 21)),
]


def test_replicas_may_take_turns_though_the_log_is_in_order_of_completion():
    scalings = [call("deployments/scale", by, at) for by, at in (("a", 3), ("b", 8), ("b", 22))]
    others = [call("selfsubjectaccessreviews", "b", 0), call("pods/binding", "a", 11), call("events", "b", 5.5)]
    assert not list(checks.writers([*LEASES, *scalings, *others]))


@pytest.mark.parametrize(
    ("strays", "complaint"),
    [
        ([call("events", "a", 20.5)], "a sent update events  at 20.500, without a Lease"),
        ([call("events", "a", 0)], "a sent update events  at 0.000, without a Lease"),
        ([call("pods/binding", "b", 11)], "b sent update pods/binding  at 11.000, while a led"),
        (
            [call("deployments/scale", "a", 8), call("deployments/scale", "b", 11, status=409)],
            "b sent update deployments/scale  at 11.000, without the shard of its earlier writes",
        ),
    ],
)
def test_a_write_outside_its_senders_term_is_reported(strays, complaint):
    assert list(checks.writers([*LEASES, *strays])) == [complaint]


def test_a_full_node_passes_and_an_overcommitted_one_does_not():
    full = [pod("n1", 2), pod("n1", 1), pod("n1"), pod("n1", 1, "Failed"), pod(None, 2, "Pending"), pod("n2", 3)]
    assert not list(checks.room(full, 3))
    leaving = pod("n1", 1, deletionTimestamp="2026-01-01T00:00:00Z")
    assert list(checks.room([*full, leaving], 3)) == ["n1 has 3 GPUs, and pods that take 4"]


def test_only_our_own_pods_and_slices_are_leftovers():
    theirs, ours = ({"metadata": {"name": "s", "labels": {MANAGED_BY: manager}}} for manager in ("other", US))
    assert not list(checks.leftovers([pod()], [theirs]))
    assert list(checks.leftovers([pod(owner="PodAutoscaler")], [ours])) == [
        "the pod p is left behind",
        "the EndpointSlice s is left behind",
    ]


def test_a_late_or_absent_decision_is_reported():
    assert list(checks.resumption("a kill", {"one": 30, "two": 30.1, "three": None})) == [
        "after a kill, two took 30.1 s",
        "after a kill, three never came",
    ]


@pytest.mark.parametrize("name", [field.name for field in fields(Usage)])
def test_growth_past_the_slack_is_reported_unless_one_look_finds_it_gone(name):
    before, slack = getattr(BASELINE, name), getattr(checks.SLACK, name)
    within, beyond = (replace(BASELINE, **{name: before + slack + more}) for more in (0, 1))
    assert list(checks.leaks([BASELINE], beyond)) == [
        f"{name} went from {before} to {before + slack + 1}, and stayed there"
    ]
    assert not list(checks.leaks([BASELINE], Usage.across(min, [beyond, within, beyond])))


def test_a_warm_process_may_keep_less_than_a_new_one():
    warm, later = (replace(BASELINE, memory_mb=megabytes) for megabytes in (102, 108))
    assert not list(checks.leaks([BASELINE], later))
    assert list(checks.leaks([BASELINE, warm], later)) == ["memory_mb went from 102 to 108, and stayed there"]


@pytest.mark.parametrize("line", ["Traceback (most recent call last):", "ERROR Task was destroyed but it is pending!"])
def test_a_crash_or_a_lost_task_in_a_log_is_reported(line):
    assert not list(checks.mishaps("operator-1", "WARNING cannot watch pods, trying again\n"))
    assert [it[:17] for it in checks.mishaps("operator-1", f"fine\n{line}\n")] == ["operator-1 logged"]


def test_an_operator_that_achieved_nothing_does_not_pass():
    writes = [call("deployments/scale"), call("pods/binding", verb="create", status=409)]
    complaints = list(checks.activity(writes, answers=0))
    assert set(complaints) - set(checks.activity(writes, answers=1)) == {"no sleeping service answered a request"}
    assert "no operator ever did create pods/binding" in complaints
    assert "no operator ever did update deployments/scale" not in complaints


def test_the_seed_decides_the_plan_which_has_every_kind_and_one_fault_of_the_leader_at_a_time():
    first, again, other = (list(itertools.islice(plans.endless(seed), 50)) for seed in (1, 1, 2))
    assert first == again != other
    assert {kind for faults in first for kind in faults} == set(plans.KINDS)
    of_the_leader = {kinds.kill_leader, kinds.freeze_leader, kinds.freeze_leader_until_replaced}
    assert all(faults and len(of_the_leader & faults.keys()) < 2 for faults in first)

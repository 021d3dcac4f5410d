"""Our verdicts beside the real kube-scheduler's, on the same objects. UPSWELL_SEED picks other objects."""

import collections
import os
import random

from support.cluster import SERVICE_ACCOUNTS, api_server_alone, eventually
from support.placement import objects as o
from support.placement import pairs as generator
from support.placement.api import RESOURCES, create_all, listed, scheduled_condition
from support.placement.models import filter_for, model
from upswell.kube.client import KubeClient
from upswell.kube.resources import PODS, Resource
from upswell.placement.selection import select_node
from upswell.placement.verdicts import Fit
from upswell.sandbox.cluster import SCHEDULER

RUNTIME_CLASSES = Resource("node.k8s.io/v1", "runtimeclasses")


async def populate(kube, pairs):
    for name, labels in generator.NAMESPACES.items():
        await kube.create(RESOURCES["namespaces"].path(), o.namespace(name, **labels))
        await kube.create(SERVICE_ACCOUNTS.path(name), {"metadata": {"name": "default"}})
    heavy = {"metadata": {"name": "heavy"}, "handler": "heavy", "overhead": {"podFixed": {"cpu": "1"}}}
    await kube.create(RUNTIME_CLASSES.path(), heavy)
    for kind, resource in RESOURCES.items():
        await create_all(kube, resource, [body for pair in pairs for body in pair.objects[kind]])
    for pair in pairs:
        await pair.finish(kube)


def our_verdicts(bodies, pairs):
    cluster, pods = model(**bodies), {body["metadata"]["name"]: body for body in bodies["pods"]}
    return {pair.name: select_node(filter_for(cluster, pods[pair.name])).verdict for pair in pairs}


async def its_verdicts(kube, pairs):
    """For each pod, None if it was accepted, else the reason."""

    async def all_are_judged():
        pods = {body["metadata"]["name"]: body for body in await listed(kube, PODS, "blue")}
        conditions = {pair.name: scheduled_condition(pods[pair.name]) for pair in pairs}
        return {name: None if each["status"] == "True" else each["message"] for name, each in conditions.items()}

    return await eventually(all_are_judged, timeout=180, interval=1)


async def test_we_accept_nothing_that_it_refuses_and_nearly_all_that_it_accepts():
    pairs = generator.generate(random.Random(int(os.environ.get("UPSWELL_SEED", "1"))), alone=20, mixed=200)
    async with (
        api_server_alone() as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
    ):
        await populate(kube, pairs)
        before = {kind: await listed(kube, resource) for kind, resource in RESOURCES.items()}
        await sandbox.start(SCHEDULER, "--kube-api-qps=5000", "--kube-api-burst=5000")
        ours = our_verdicts(before, pairs)
        refusals = await its_verdicts(kube, pairs)

    unsafe = [
        (pair.rules, pair.pod, refusals[pair.name]) for pair in pairs if ours[pair.name].fits and refusals[pair.name]
    ]
    assert unsafe == []

    covered = [pair for pair in pairs if "beyond_our_rules" not in pair.rules]
    accepted = [pair for pair in covered if not refusals[pair.name]]
    missed = [(pair.name, pair.rules, ours[pair.name].reason) for pair in accepted if not ours[pair.name].fits]
    print(f"{len(pairs)} pairs; within our rules it accepted {len(accepted)} of {len(covered)}; we missed {missed}")
    assert len(missed) <= 0.05 * len(accepted)
    assert all(ours[pair.name].fit is Fit.CANNOT_TELL for pair in pairs if pair.rules == ["beyond_our_rules"])

    outcomes = collections.defaultdict(set)
    for pair in pairs:
        if len(pair.rules) == 1:
            outcomes[pair.rules[0]].add((not refusals[pair.name], ours[pair.name].fits))
    agreed_both_ways = {rule for rule, seen in outcomes.items() if {(True, True), (False, False)} <= seen}
    assert agreed_both_ways == generator.RULES.keys() - {"beyond_our_rules"}

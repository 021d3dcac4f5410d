"""Changes of a workload's owner among the replicas, while a workload stays under a load that only ever rises."""

import contextlib
import itertools
import shutil
import time
from collections import Counter

import yaml

from e2e.release import NAMESPACE
from e2e.workloads import WINDOW_SECONDS, Chat
from support.cluster import CRDS, eventually
from support.helm import CHART
from support.side_by_side import side_by_side
from upswell.control.sharding import membership
from upswell.control.sharding.keys import hashed
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, PODS


@contextlib.asynccontextmanager
async def under_load(cluster, kube, audit, namespace):
    """A workload of two pods, which must end at the size that its load needs, and never shrink on the way."""
    async with Chat(cluster, kube, namespace) as chat:
        await chat.ask_for_another_pod()
        await chat.until_ready()
        yield chat
        await chat.until_ready()
        await eventually(lambda: chat.load.served, 60)  # A quick fail-over is done before the first request is.
    counts = [call.body["spec"]["replicas"] for call in audit.scalings(namespace)]
    assert counts == sorted(counts)
    assert counts[-1] == chat.wanted
    assert not chat.load.failures


async def owner_of(release, audit, chat):
    """The pod that holds the workload's shard, once the replicas have their shares."""
    await release.leader()
    name = f"{release.name}-shard-{hashed(f'{chat.namespace}/chat', 64)}"

    def holder():
        claims = {
            it.name: it.body["spec"].get("holderIdentity", "")
            for it in audit.writes(0)
            if it.name.startswith(f"{release.name}-shard-") and it.status < 300
        }
        return sorted(Counter(claims.values()).values()) == [32, 32] and claims[name].partition("_")[0]

    return await eventually(holder, 60)


async def next_scaling(audit, chat, since):
    return (await eventually(lambda: audit.scalings(chat.namespace, since), 60))[0]


async def test_after_a_clean_stop_another_acts_before_the_lease_runs_out(cluster, kube, audit, release, namespace):
    async with under_load(cluster, kube, audit, namespace) as chat:
        leader = await owner_of(release, audit, chat)
        process = await release.process(leader)

        stopped_at = time.time()
        process.terminate()  # As the kubelet is about to, but however busy that is.
        await kube.delete(PODS.path(NAMESPACE, leader))
        # A higher minimum is due at once. More load would add the time that it takes to show in a window.
        await chat.ask_for_another_pod()
        await chat.edit(minReplicas=chat.wanted)
        scaling = await next_scaling(audit, chat, stopped_at)
        await chat.edit(minReplicas=1)

        print(f"fail-over after a clean stop: {scaling.time - stopped_at:.2f} s")
        assert scaling.pod != leader
        assert (
            scaling.time - stopped_at < membership.RENEW_DEADLINE
        )  # The successor did not wait for the Lease to run out.


@side_by_side
async def test_a_frozen_owner_writes_nothing_before_it_has_joined_again(cluster, kube, audit, owner):
    release, namespace = owner
    async with under_load(cluster, kube, audit, namespace) as chat:
        frozen = await owner_of(release, audit, chat)
        process = await release.process(frozen)

        frozen_at = time.time()
        process.suspend()
        try:
            await chat.ask_for_another_pod()
            take_over = await next_scaling(audit, chat, frozen_at)
        finally:
            resumed_at = time.time()
            process.resume()
        await release.until_logged(frozen, "it joins them again")
        await chat.ask_for_another_pod()
        await next_scaling(audit, chat, resumed_at)

        print(f"fail-over after a freeze: {take_over.time - frozen_at:.2f} s")
        assert take_over.pod != frozen
    writes = [call for call in audit.writes(resumed_at) if call.pod == frozen]
    assert {
        call.resource
        for call in itertools.takewhile(lambda call: "-replica-" not in call.name or call.status > 299, writes)
    } <= {"leases"}


@side_by_side
async def test_an_upgrade_renews_the_pods_and_the_crd_and_changes_no_count(
    cluster, kube, audit, owner, tmp_path_factory
):
    release, namespace = owner
    async with under_load(cluster, kube, audit, namespace) as chat:
        tmp_path = tmp_path_factory.mktemp("chart")
        newer = shutil.copytree(CHART, tmp_path / "upswell")
        crd = yaml.safe_load((newer / "files/podautoscalers.yaml").read_text())
        crd["spec"]["names"]["shortNames"].append("newer")
        (newer / "files/podautoscalers.yaml").write_text(yaml.safe_dump(crd))
        old_pods, workload = await release.pods(), await kube.get(DEPLOYMENTS.path(chat.namespace, "chat"))

        await release.apply("--reset-then-reuse-values", chart=newer, podAnnotations={"upgraded": "yes"})
        leader = await release.leader()

        def has_led_past_its_first_window():
            # During that window it would not shrink anything in any case.
            times = [call.time for call in audit.writes(0) if call.pod == leader and call.resource == "leases"]
            return times[-1] - times[0] > WINDOW_SECONDS + 3

        await eventually(has_led_past_its_first_window, 60, interval=0.5)
        assert not old_pods.keys() & (await release.pods()).keys()
        assert "newer" in (await kube.get(CRDS.path(name=str(AUTOSCALERS))))["spec"]["names"]["shortNames"]
        generation = (await kube.get(DEPLOYMENTS.path(chat.namespace, "chat")))["metadata"]["generation"]
        assert generation == workload["metadata"]["generation"]


@side_by_side
async def test_after_a_kill_another_takes_its_shards_and_acts(cluster, kube, audit, owner):
    """It comes last, when the other releases no longer take the CPU to start."""
    release, namespace = owner
    async with under_load(cluster, kube, audit, namespace) as chat:
        process = await release.process(await owner_of(release, audit, chat))

        killed_at = time.time()
        process.kill()
        await chat.ask_for_another_pod()
        scaling = await next_scaling(audit, chat, killed_at)

        print(f"fail-over after a kill: {scaling.time - killed_at:.2f} s")
        await eventually(
            lambda: any(
                "-shard-" in call.name and call.namespace == NAMESPACE and call.pod == scaling.pod
                for call in audit.writes(killed_at)
            )
        )

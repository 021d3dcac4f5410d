"""What becomes of a sleeping Service when its autoscaler, or the operator, goes away."""

import asyncio
import json
import subprocess
import sys

import pytest

from support.cluster import eventually, operator_process
from support.outage import Outage
from support.side_by_side import Crowd, side_by_side
from support.specs import activator_source
from upswell.activation.lifecycle import UNSEEN_SECONDS
from upswell.kube.resources import DEPLOYMENTS, PODS, SERVICES
from upswell.link.messages import SERVER_NAME
from upswell.sandbox.credentials import self_signed
from upswell.sandbox.processes import free_port
from waking.shipping import RolloutDriver, template, traffic
from waking.sleeper import own_tenant, workload
from waking.standby import HOOKS, StandbyWorkload


@pytest.fixture(scope="module")
def crowd(request, rig):
    return Crowd(request, outage=Outage(rig.kill_operator, rig.start_operator).place, tenant=lambda: own_tenant(rig))


async def slice_is_gone(tenant, name):
    async def is_gone():
        return await tenant.slice(name) is None

    await eventually(is_gone, 60)


@side_by_side
async def test_deleting_the_autoscaler_at_zero_restores_a_replica_even_if_the_operator_was_down(outage, tenant):
    await asyncio.gather(*(tenant.sleeper(name, selector=True) for name in ("seen", "missed", "edited")))
    await tenant.delete("seen")
    await tenant.edit("edited", activation=None)
    assert await tenant.work(name="seen")
    async with outage():
        await tenant.delete("missed")
    for name in "seen", "missed", "edited":
        await slice_is_gone(tenant, name)
        assert await tenant.replicas(name) == 1
        assert await tenant.work(name=name)


@side_by_side
async def test_a_new_leader_keeps_the_ports_and_lets_sleepers_sleep(outage, tenant):
    await asyncio.gather(tenant.sleeper("kept", selector=True), tenant.sleeper("slip"))

    async def ports(*names):
        return [(await tenant.slice(name))["ports"][0]["port"] for name in names]

    before = await ports("kept", "slip")
    async with outage():
        await tenant.edit("slip", metricsSources=[activator_source(target=True)])
    await tenant.sleeper("new")
    await tenant.condition("ValidSpec", "InvalidSpec", "slip")

    assert await ports("kept", "slip") == before
    assert len(set(await ports("kept", "slip", "new"))) == 3
    assert [await tenant.replicas(name) for name in ("kept", "slip")] == [0, 0]
    # A slip in the spec has not taken the Service's only route away.
    assert all(await asyncio.gather(tenant.work(name="kept"), tenant.work(name="slip")))


@side_by_side
async def test_without_the_operator_warm_traffic_flows(outage, tenant):
    await tenant.sleeper()
    served = await tenant.work()
    await tenant.settled()
    async with outage():
        assert await asyncio.gather(*(tenant.work() for _ in range(20))) == [served] * 20


async def test_a_sleeper_gets_a_replica_where_activation_is_off(tenant, rig, tmp_path):
    await rig.kill_operator()
    await rig.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(replicas=0))
    await tenant.expose()
    await tenant.activate()
    self_signed(tmp_path, SERVER_NAME)
    link = f"--link-listen=127.0.0.1:{free_port()}", f"--link-certificates={tmp_path}"
    flags = "--activation-namespace=default", "--activator-account=kube-system/upswell-activator"
    async with operator_process(rig.cluster.kubeconfig, "--no-leader-election", *link, *flags):
        await tenant.condition("AbleToSleep", "NotEnabled", "web")
        await tenant.reaches(1, "web")
        assert await tenant.slice() is None


@side_by_side
async def test_the_sweep_wakes_everything_and_leaves_every_service_a_route(outage, tenant, rig):
    resting = StandbyWorkload(tenant, "resting")
    await asyncio.gather(tenant.sleeper("direct", selector=True), tenant.sleeper("proxied"), resting.create(**HOOKS))
    await resting.rests(server="10m")
    async with outage():
        sweep = sys.executable, "-m", "upswell", "sweep", f"--kubeconfig={rig.cluster.kubeconfig}"
        command = rig.cluster.command(*sweep, "-n", tenant.namespace)  # From there it can reach the hook.
        report = json.loads(
            await asyncio.to_thread(subprocess.check_output, [*command, "--propagation-delay=2s", "-o", "json"])
        )
        both = [f"{tenant.namespace}/{name}" for name in ("direct", "proxied")]
        assert {name: sorted(entries) for name, entries in report.items()} == {
            "woken": both,
            "restored": [f"{tenant.namespace}/{resting.pod_name}"],
            "stillOnStandby": [],
            "notReady": [],
            "removed": [*both, f"{tenant.namespace}/resting"],
            "withoutRoute": [],
        }
        assert all(await asyncio.gather(tenant.work(name="direct"), tenant.work(name="proxied")))
        await resting.is_whole(server="100m")
        assert await resting.work() == resting.pod_name


@side_by_side
async def test_a_leader_that_is_killed_during_standby_changes_nothing(outage, tenant):
    hooked, direct = await asyncio.gather(
        StandbyWorkload(tenant, "hooked").create(after="3s", **HOOKS),
        StandbyWorkload(tenant, "direct").create(selector=True, after="3s"),
    )
    await asyncio.gather(hooked.rests(server="10m"), direct.rests(server="10m"))

    async def facts():
        return [(await it.pod())["metadata"]["generation"] for it in (hooked, direct)], await hooked.calls()

    before = await facts()
    async with outage():
        pass
    # A target that is made now cannot get there before the new leader has looked at the others for that long.
    witness = await StandbyWorkload(tenant, "witness").create(after=f"{UNSEEN_SECONDS + 1:g}s")
    await witness.rests()

    assert await facts() == before
    for web in hooked, direct:
        assert (await tenant.status(web.name))["activation"]["state"] == "Standby"
        await web.while_called(web.is_whole(server="100m"))


@side_by_side
async def test_a_pod_on_standby_is_restored_whatever_becomes_of_its_autoscaler(outage, tenant):
    workloads = await asyncio.gather(
        *(StandbyWorkload(tenant, it).create(**HOOKS) for it in ("edited", "deleted", "forgotten"))
    )
    await asyncio.gather(*(it.rests(server="10m") for it in workloads))
    await tenant.edit("edited", activation={"standby": None})
    async with outage():
        await tenant.delete("deleted")
        await tenant.delete("forgotten")
        await tenant.kube.delete(SERVICES.path(tenant.namespace, "forgotten"))

    for web in workloads:
        await web.is_whole(server="100m")
        assert (await web.calls())[-1] == "POST resume"
    await slice_is_gone(tenant, "deleted")
    assert [await web.work() for web in workloads[:2]] == [web.pod_name for web in workloads[:2]]


@side_by_side
async def test_a_revision_whose_autoscaler_is_invalid_keeps_its_traffic_through_a_restart(outage, tenant):
    web, split = RolloutDriver(tenant), {"one": 50, "other": 50}
    for name in split:
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(name, version=name))
        await tenant.activate(name, service="web", idleAfter="1h")
    await web.create(traffic=[{"revision": name, "percent": percent} for name, percent in split.items()])
    await web.serves(split)
    night = {"name": "night", "timezone": "Nowhere/Nothing", "startTime": "01:00", "endTime": "02:00", "minReplicas": 1}
    await tenant.edit("one", schedules=[night])
    await tenant.condition("ValidSpec", "InvalidSpec", "one")
    async with outage():
        await web.edit(maxSurge=2)  # Status then shows when the next operator has looked at it.
    await web.serves(split)
    assert (await web.versions(30)).keys() == split.keys()


@side_by_side
async def test_a_move_ends_although_the_spec_turned_invalid_before_a_restart(outage, tenant):
    web, gated = RolloutDriver(tenant), template("v2")
    gated["spec"]["schedulingGates"] = [{"name": "example.com/test"}]
    await web.create(template=template("v1"), autoscaling={"minReplicas": 1}, maxSurge=2)
    await web.serves({"web-1": 100})
    await web.edit(template=gated)
    await web.has_pods({"web-1": 1, "web-2": 1})
    async with outage():
        await web.edit(autoscaling={"maxReplica": 3}, maxSurge=7)
        for pod in (await tenant.kube.get(PODS.path(tenant.namespace)))["items"]:
            path = PODS.path(tenant.namespace, pod["metadata"]["name"])
            await tenant.kube.patch(path, {"spec": {"schedulingGates": None}})
    status = await web.until(lambda status: traffic(status) == {"web-2": 100} and "move" not in status)
    assert (status["moveSettings"]["maxSurge"], await web.versions(3)) == (2, {"v2": 3})


@side_by_side
async def test_the_revisions_of_an_invalid_set_keep_their_own_ports_through_a_restart(outage, tenant):
    web, split = RolloutDriver(tenant), {"web-1": 50, "web-2": 50}
    await web.create(template=template("v1"), ports=[{"port": 80, "targetPort": 8000}])
    await web.serves({"web-1": 100})
    entries = [{"revision": "web-1", "percent": 50}, {"latest": True, "percent": 50}]
    await web.edit(template=template("v2", port=9000), ports=[{"port": 80, "targetPort": 9000}], traffic=entries)
    await web.serves(split)
    async with outage():
        await web.edit(autoscaling={"maxReplica": 3})
    await web.has_reason("InvalidSpec")
    assert (traffic(await web.until(bool)), (await web.versions(30)).keys()) == (split, {"v1", "v2"})

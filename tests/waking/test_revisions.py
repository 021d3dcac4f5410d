"""RevisionSets on real nodes."""

import asyncio
import contextlib

from support import engine_pages
from support.cluster import eventually
from support.scaling import conditions
from support.side_by_side import lengthy, side_by_side
from support.specs import activator_source, pod_source
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, NETWORK_POLICIES, SERVICES
from waking.shipping import RolloutDriver, template, traffic
from waking.sleeper import workload
from waking.test_scarce_gpus import gpus

LATEST = [{"latest": True, "percent": 100}]


def per_pod(requests):
    return {"metricsSources": [activator_source(target=requests)], "observeWindowSeconds": 10}


@contextlib.asynccontextmanager
async def counting_pods(web):
    counts = []

    async def count():
        while True:
            counts.append((await web.pods()).total())
            await asyncio.sleep(0.2)

    task = asyncio.create_task(count())
    try:
        yield counts
    finally:
        task.cancel()


async def names(tenant, resource):
    return {item["metadata"]["name"] for item in (await tenant.kube.get(resource.path(tenant.namespace)))["items"]}


async def test_under_load_only_the_first_step_of_a_revision_that_answers_500_loses_requests(tenant):
    web = RolloutDriver(tenant)
    await web.create(template=template("v1"), autoscaling=per_pod(3.5) | {"maxReplicas": 3})
    await web.serves({"web-1": 100})
    async with web.load(clients=10, seconds=0.3) as results:
        await eventually(lambda: results["v1"])
        await tenant.until(lambda status: status["readyPods"] == 3, "web-1", 60)

        canary = [{"revision": "web-1", "percent": 90}, {"latest": True, "percent": 10, "tag": "next"}]
        await web.edit(template=template("v2", port=9000), traffic=canary)
        await web.serves({"web-1": 90, "web-2": 10})
        before = results.copy()
        await eventually(lambda: (results - before).total() >= 400, 60)
        assert 0.05 < (results - before)["v2"] / (results - before).total() < 0.15
        assert await web.versions(5, "web-next") == {"v2": 5}

        async with counting_pods(web) as counts:
            await web.edit(traffic=LATEST)
            await web.until(lambda status: traffic(status)["web-2"] > 10)
            await tenant.rig.kill_operator()
            await tenant.rig.start_operator()
            await web.serves({"web-2": 100})
            await web.has_pods({"web-2": 3})
        assert max(counts) == 4
        assert await names(tenant, SERVICES) == {"web"}

        await web.edit(template=template("v3", start="exit 1"))
        await web.has_reason("RevisionFailing", saying="CrashLoopBackOff")
        assert traffic(await web.until(bool)) == {"web-2": 100}
        assert results.keys() == {"v1", "v2"}

        await web.edit(template=template("v4", broken=True))
        assert "against 0 of" in await web.has_reason("RevisionRejected")
        await web.has_pods({"web-2": 3})
        lost = results["500 pod broken"]

        await web.edit(template=template("v1"))
        await web.serves({"web-1": 100})
        await web.has_pods({"web-1": 3})
    print(results)
    assert results.keys() == {"v1", "v2", "500 pod broken"}
    assert 3 <= results["500 pod broken"] == lost < 20
    assert await names(tenant, AUTOSCALERS) == {"web-1", "web-2", "web-3", "web-4"}


@side_by_side
@lengthy
async def test_revisions_swap_on_one_gpu_and_a_bad_one_gives_it_back_with_no_request_lost(tenant):
    web = RolloutDriver(tenant)
    async with gpus(tenant, 1) as (_, settings):
        gpu = {"container": settings["container"]}
        await web.create(template=template("v1", **gpu), swapAfter="2s")
        await web.serves({"web-1": 100})
        async with web.load(clients=3) as results:
            await web.edit(template=template("v2", start="sleep 3", **gpu))
            await web.serves({"web-2": 100})
            await web.edit(template=template("v3", start="exit 1", **gpu))
            assert "its room was needed" in await web.has_reason("RevisionRejected")
            answered = results["v2"]
            await eventually(lambda: results["v2"] > answered + 10, 60)
        assert results.keys() == {"v1", "v2"}
        await web.has_pods({"web-2": 1})


@side_by_side
@lengthy
async def test_one_object_sleeps_wakes_keeps_its_history_short_and_takes_only_its_own_with_it(tenant):
    web, quick = RolloutDriver(tenant), {"observeWindowSeconds": 2, "activation": {"idleAfter": "2s"}}
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload("web-other", replicas=0))
    await web.create(template=template("v1"), autoscaling=quick, revisionHistoryLimit=1)
    await web.serves({"web-1": 100})
    await web.has_pods({})
    for number in 2, 3:
        await web.edit(template=template(f"v{number}"))
        await web.serves({f"web-{number}": 100})
    await web.until(lambda status: [it["name"] for it in status["revisions"]] == ["web-2", "web-3"])
    assert await names(tenant, AUTOSCALERS) == {"web-2", "web-3"}
    await web.has_pods({})
    assert await web.versions(1) == {"v3": 1}

    await web.edit(autoscaling=quick | {"minReplicas": 2})
    await web.has_pods({"web-3": 2})
    assert (await web.until(bool))["latestRevision"] == "web-3"
    assert "warnings" not in await tenant.until(lambda status: status["actualScale"] == 2, "web-3")
    await tenant.until(lambda status: status["effectiveSpec"]["minReplicas"] == 2, "web-2")
    assert (
        conditions(await tenant.until(lambda status: status["actualScale"] == 0, "web-2"))["Ready"]["status"] == "True"
    )

    await tenant.kube.delete(web.path)

    async def is_gone():
        left = [await names(tenant, resource) for resource in (DEPLOYMENTS, AUTOSCALERS, SERVICES)]
        return left == [{"web-other"}, set(), set()]

    await eventually(is_gone, 60)


@side_by_side
async def test_bad_input_is_refused_with_the_cause_and_the_last_good_split_stays(tenant):
    web, kube, namespace = RolloutDriver(tenant), tenant.kube, tenant.namespace
    await tenant.expose("web", selector=True)
    theirs = await kube.get(SERVICES.path(namespace, "web"))
    await web.create(template=template("v1"))
    assert "a Service named web exists" in await web.has_reason("NameTaken")
    assert (await kube.get(SERVICES.path(namespace, "web")), await names(tenant, DEPLOYMENTS)) == (theirs, set())
    await kube.delete(SERVICES.path(namespace, "web"))
    await web.serves({"web-1": 100})

    await web.edit(traffic=[{"revision": "web-7", "percent": 100}])
    assert "web-7, which does not exist; the revisions are web-1" in await web.has_reason("UnknownRevision")
    await web.edit(traffic=LATEST, autoscaling={"maxReplica": 3})
    assert "spec.autoscaling.maxReplica: unknown field" in await web.has_reason("InvalidSpec")
    await web.edit(autoscaling={}, template=template("v2", container={"imagePulPolicy": "Never"}))
    assert "imagePulPolicy" in await web.has_reason("InvalidSpec")
    await kube.create(DEPLOYMENTS.path(namespace), workload("web-2", replicas=0))
    await web.edit(template=template("v2"))
    assert "a Deployment named web-2 exists" in await web.has_reason("NameTaken")
    assert await names(tenant, AUTOSCALERS) == {"web-1"}
    assert (traffic(await web.until(bool)), await web.versions(2)) == ({"web-1": 100}, {"v1": 2})


@side_by_side
@lengthy
async def test_it_splits_between_ones_own_autoscalers_of_every_kind_and_wakes_those_that_sleep(tenant):
    web, kube = RolloutDriver(tenant), tenant.kube
    await tenant.sleeper("own", body=workload("own", replicas=0, version="own"))
    for name, replicas in ("lent", 0), ("plain", 1):
        await kube.create(DEPLOYMENTS.path(tenant.namespace), workload(name, replicas, version=name))
    await tenant.autoscale(pod_source("hits_total", 1000, path="/cgi-bin/metrics"), name="plain")
    split = {"plain": 50, "own": 30, "lent": 20}
    await web.create(traffic=[{"revision": name, "percent": percent} for name, percent in split.items()])
    assert "lent, which is no PodAutoscaler" in await web.has_reason("UnknownRevision")
    await tenant.activate("lent", service="web", idleAfter="1h")
    await web.serves(split)
    assert (await tenant.replicas("own"), await tenant.replicas("lent")) == (0, 0)
    assert (await web.versions(60)).keys() == split.keys()

    await web.edit(traffic=[{"revision": "plain", "percent": 100}])
    await web.serves({"plain": 100})
    await tenant.reaches(0, "lent")
    assert (await web.versions(10), await web.versions(1, "own")) == ({"plain": 10}, {"own": 1})
    await kube.delete(web.path)
    # A new cluster's garbage collector looks for new kinds only every 30 s.
    await tenant.condition("AbleToSleep", "ServiceNotFound", "lent", timeout=90)
    assert await names(tenant, AUTOSCALERS) == await names(tenant, DEPLOYMENTS) == split.keys()


@side_by_side
async def test_a_caller_that_a_revisions_policy_excludes_does_not_get_through_the_split(tenant):
    web = RolloutDriver(tenant)
    await web.create(template=template("v1"), autoscaling={"activation": {"idleAfter": "1h"}})
    await web.serves({"web-1": 100})
    await eventually(lambda: tenant.answers("/health"))
    # It is a node that calls, and so it is exempt only while every pod is on that node.
    await web.edit(template=template("v2", nodeName=tenant.rig.cluster.nodes[1].name))
    await web.serves({"web-2": 100})
    selector = {"matchLabels": {"autoscaling.upswell.dev/revision-set": "web"}}
    policy = {"metadata": {"name": "nobody"}, "spec": {"podSelector": selector}}
    await tenant.kube.create(NETWORK_POLICIES.path(tenant.namespace), policy)
    activator = await tenant.via_activator(tenant.rig.cluster.nodes[1].name)

    async def is_refused():
        return not await tenant.answers("/health", **activator)

    await eventually(is_refused)
    await tenant.kube.delete(NETWORK_POLICIES.path(tenant.namespace, "nobody"))
    await eventually(lambda: tenant.answers("/health", **activator))


@side_by_side
async def test_a_target_port_that_changes_with_the_template_leaves_the_older_revision_its_own(tenant):
    web = RolloutDriver(tenant)
    await web.create(template=template("v1"), ports=[{"port": 80, "targetPort": 8000}])
    await web.serves({"web-1": 100})
    async with web.load(clients=2) as results:
        await web.edit(template=template("v2", port=9000, start="sleep 3"), ports=[{"port": 80, "targetPort": 9000}])
        await web.until(lambda status: status["latestRevision"] == "web-2")
        await web.serves({"web-2": 100})
    assert results.keys() == {"v1", "v2"}
    await web.edit(template=template("v1"))  # As a rollback does, which leaves the ports alone.
    await web.serves({"web-1": 100})
    assert await web.versions(1) == {"v1": 1}


@side_by_side
async def test_a_new_revision_starts_with_the_slots_that_the_last_one_learned(tenant):
    def engine(version, running, waiting):
        body = template(version)
        command = body["spec"]["containers"][0]["command"]
        page = engine_pages.llama_cpp(running, waiting, 0, 0)
        command[2] = command[2].replace("exec httpd", f"echo '{page}' > metrics; exec httpd")
        return body

    def has_six_slots(status):
        return (status["metrics"][0]["slots"], status["metrics"][0]["slotsBasis"]) == (6, "Queue")

    web = RolloutDriver(tenant)
    await web.create(template=engine("v1", 6, 2), autoscaling={"maxReplicas": 1})
    await tenant.until(has_six_slots, "web-1", 60)
    await web.serves({"web-1": 100})
    await web.edit(template=engine("v2", 1, 0))
    await tenant.until(lambda status: has_six_slots(status) and 0 < status["metrics"][0]["stable"] <= 1, "web-2", 60)


@side_by_side
async def test_what_is_changed_or_deleted_by_hand_comes_back_even_while_a_template_is_refused(tenant):
    web, kube, path = RolloutDriver(tenant), tenant.kube, AUTOSCALERS.path(tenant.namespace, "web-1")

    async def is_as_made():
        return "web-1" in await names(tenant, AUTOSCALERS) and (await kube.get(path))["spec"]["maxReplicas"] == 10

    await web.create(template=template("v1"))
    await web.serves({"web-1": 100})
    await kube.patch(path, {"spec": {"maxReplicas": 2}})
    await eventually(is_as_made)
    await web.edit(template=template("v2", container={"imagePulPolicy": "Never"}), autoRollback=False)
    await web.has_reason("InvalidSpec")
    assert (await web.until(bool))["moveSettings"]["autoRollback"]
    await kube.delete(path)
    await eventually(is_as_made)
    await tenant.serves("v1")

    await kube.patch(path, {"metadata": {"finalizers": ["example.com/slow"]}})
    await kube.delete(web.path)
    await web.create(template=template("v3"))
    await web.until(lambda status: "earlier PodAutoscaler web-1" in conditions(status)["Ready"]["message"])
    await kube.patch(path, {"metadata": {"finalizers": None}})
    await web.serves({"web-1": 100})
    await tenant.serves("v3")

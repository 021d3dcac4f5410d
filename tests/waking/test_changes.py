"""Users change their Services, targets and autoscalers while a target sleeps."""

import asyncio
import json

from support.cluster import eventually, kubectl, ready_pods
from support.side_by_side import lengthy, side_by_side
from upswell.kube.resources import DEPLOYMENTS, ENDPOINT_SLICES, SERVICES, STATEFUL_SETS
from waking.sleeper import LOADING, owner, workload


@side_by_side
async def test_a_service_that_is_pointed_elsewhere_is_left_to_its_new_pods(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload("green", version="green"))
    await tenant.sleeper(selector=True)
    await tenant.kube.patch(SERVICES.path(tenant.namespace, "web"), {"spec": {"selector": {"app": "green"}}})
    await tenant.condition("AbleToSleep", "SharedService", "web")

    async def has_left_the_path():
        return not (await tenant.slice())["endpoints"]

    await eventually(has_left_the_path)
    await tenant.serves("green")


@side_by_side
async def test_endpoints_left_behind_by_a_removed_selector_are_cleared(tenant):
    kube, namespace = tenant.kube, tenant.namespace
    await kube.create(DEPLOYMENTS.path(namespace), workload())
    await tenant.expose(selector=True)
    await eventually(lambda: tenant.answers("/health"), 60)
    await kube.patch(SERVICES.path(namespace, "web"), {"spec": {"selector": None}})
    await tenant.activate(ignorePaths=["/health"])
    await tenant.asleep()
    assert (await kube.get(ENDPOINT_SLICES.path(namespace)))["items"] == [await tenant.slice()]
    assert await tenant.work()


@side_by_side
async def test_a_hand_written_slice_is_kept_and_keeps_the_target_awake(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload())
    await tenant.expose()
    metadata = {"name": "mine", "labels": {"kubernetes.io/service-name": "web"}}
    # With no ports it takes no traffic, and with no conditions its endpoint counts as ready.
    mine = {"metadata": metadata, "addressType": "IPv4", "endpoints": [{"addresses": ["192.0.2.1"]}]}
    await tenant.kube.create(ENDPOINT_SLICES.path(tenant.namespace), mine)
    await tenant.activate()
    assert "EndpointSlice mine" in (await tenant.condition("Ready", "OtherEndpoints", "web"))["message"]
    await tenant.serves("v1")
    await tenant.kube.delete(ENDPOINT_SLICES.path(tenant.namespace, "mine"))
    await tenant.asleep()


@side_by_side
@lengthy
async def test_a_service_without_a_selector_gets_one_when_its_autoscaler_goes_and_loses_it_to_the_next(tenant):
    async def is_released():
        assert await tenant.work()
        return await tenant.slice() is None

    async def service():
        return await tenant.kube.get(SERVICES.path(tenant.namespace, "web"))

    await tenant.sleeper()
    await tenant.delete("web")
    await eventually(is_released, 60)
    assert await tenant.work()
    assert (await service())["spec"]["selector"] == {"app": "web"}

    await tenant.activate(ignorePaths=["/health"])
    await tenant.asleep()
    assert ("selector" in (await service())["spec"], (await service())["metadata"].get("annotations")) == (False, None)
    assert await tenant.work()


@side_by_side
async def test_a_service_and_a_target_that_are_created_anew_are_picked_up(tenant):
    await tenant.sleeper()
    before = await tenant.slice()
    await tenant.kube.delete(DEPLOYMENTS.path(tenant.namespace, "web"))
    await tenant.kube.delete(SERVICES.path(tenant.namespace, "web"))
    await tenant.expose()
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(replicas=0, version="anew"))
    await eventually(lambda: tenant.answers("/health"))
    assert (await tenant.work())[1] == "anew"

    async def has_another_port():
        return (await tenant.slice())["ports"] != before["ports"]

    await eventually(has_another_port)

    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload("next", 0, version="next"))
    await tenant.edit("web", scaleTargetRef={"name": "next"})
    await tenant.until(
        lambda status: (status["observedGeneration"], status["activation"]["state"]) == (2, "Asleep"), "web"
    )
    await tenant.serves("next")


@side_by_side
async def test_a_retargeted_autoscaler_wakes_its_new_target_and_removes_its_first_pod_of_the_old(tenant):
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload("next", 0, version="next"))
    await tenant.sleeper(body=workload(replicas=0, initContainers=[LOADING]))
    request = asyncio.create_task(tenant.work())
    assert owner(*(await tenant.pods_are(bool)).values()) == "PodAutoscaler"
    await tenant.edit("web", scaleTargetRef={"name": "next"})

    assert (await request)[1] == "next"
    await tenant.pods_are(lambda pods: not pods)
    await tenant.settled(name="next")
    assert await tenant.replicas("web") == 0


@side_by_side
async def test_a_rollout_that_is_stuck_keeps_the_old_pod_awake(tenant):
    path, absent = (
        DEPLOYMENTS.path(tenant.namespace, "web"),
        {"image": "localhost/absent:1", "imagePullPolicy": "Never"},
    )
    await tenant.sleeper()
    served = await tenant.work()
    await tenant.settled()
    await tenant.kube.replace(path, workload(container=absent))
    await tenant.condition("Ready", "ImagePullFailed", "web")
    await tenant.edit("web", activation={"idleAfter": "1s"})
    await tenant.until(lambda status: status["observedGeneration"] == 2, "web")
    assert (await tenant.status("web"))["activation"]["message"] == "a rollout has not finished"
    assert await tenant.work() == served


@side_by_side
async def test_a_target_that_sleeps_only_by_a_schedule_is_woken(tenant):
    always = {"name": "always", "startTime": "00:00", "endTime": "24:00", "minReplicas": 0}
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload())
    await tenant.expose()
    await tenant.activate(spec={"minReplicas": 1, "schedules": [always]}, ignorePaths=["/health"])
    await tenant.asleep()
    assert await tenant.work()


@side_by_side
async def test_a_paused_sleeper_holds_its_requests_until_it_is_resumed(tenant):
    await tenant.sleeper(spec={"paused": True})
    request = asyncio.create_task(tenant.work())
    await tenant.until(lambda status: status["activation"]["held"] == 1, "web")
    assert (await tenant.condition("Ready", "PausedAtZero", "web"))["status"] == "False"
    assert not await tenant.pods()
    await tenant.edit("web", paused=False)
    assert await request


@side_by_side
async def test_a_refused_slice_is_named(tenant):
    await tenant.limit({"count/endpointslices.discovery.k8s.io": "0"})
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload())
    await tenant.expose()
    await tenant.activate()
    assert "quota" in (await tenant.condition("Ready", "SliceRefused", "web"))["message"]
    assert await tenant.replicas("web") == 1


@side_by_side
async def test_a_stateful_sets_last_pod_finishes_its_request(tenant):
    body = workload(replicas=2) | {"kind": "StatefulSet"}
    body["spec"]["ordinals"] = {"start": 5}
    await tenant.kube.create(STATEFUL_SETS.path(tenant.namespace), body)
    await tenant.expose()
    target = {"kind": "StatefulSet", "name": "web"}
    await tenant.activate(spec={"minReplicas": 2, "scaleTargetRef": target}, maxConcurrency=1)
    await ready_pods(tenant.kube, tenant.namespace, "web", 2, timeout=60)
    await eventually(lambda: tenant.answers("/health"))
    requests = asyncio.gather(tenant.work("gate"), tenant.work("gate"))
    await tenant.at_work(2)
    await tenant.edit("web", minReplicas=1)
    await tenant.holds("Draining", "web")
    assert sorted(name for name, _ in await tenant.open_gate_until(requests)) == ["web-5", "web-6"]
    await tenant.reaches(1, "web", STATEFUL_SETS)


@side_by_side
@lengthy
async def test_a_gitops_tool_is_left_in_peace_and_named_if_it_resets_the_replicas(tenant, rig):
    async def apply(body):
        flags = "--server-side", "--field-manager=argocd-controller", "-n", tenant.namespace, "-f", "-"
        force = ["--force-conflicts"] if "replicas" in body["spec"] else []
        await kubectl(rig.cluster, "apply", *flags, *force, stdin=json.dumps(body), check=True)

    without_replicas = workload()
    del without_replicas["spec"]["replicas"]
    await apply(without_replicas)
    await tenant.expose()
    await tenant.activate(idleAfter="1s", ignorePaths=["/health"])
    await tenant.asleep()
    await apply(without_replicas)  # No conflict: we own none of its fields.
    assert await tenant.replicas("web") == 0

    for _ in range(3):
        await tenant.reaches(0, "web", timeout=60)
        await apply(workload())
    condition = await tenant.condition("AbleToScale", "OtherWriter", "web")
    assert condition["message"].startswith("argocd-controller keeps setting Deployment/web back to 1")
    await tenant.until(lambda status: "keeps waking it" in status["activation"]["message"], "web")


@side_by_side
async def test_raising_the_minimum_wakes_a_sleeper(tenant):
    await tenant.sleeper()
    await tenant.edit("web", minReplicas=2)
    await ready_pods(tenant.kube, tenant.namespace, "web", 2, timeout=60)
    assert await tenant.work()

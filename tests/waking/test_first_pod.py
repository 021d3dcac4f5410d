"""The first pod: where it starts, what it is made from, and how the ReplicaSet gets it."""

import asyncio
import contextlib

from support.cluster import eventually, is_ready, kubectl, ready_pods
from support.side_by_side import lengthy, side_by_side
from support.specs import activator_source
from upswell.kube.resources import DEPLOYMENTS, PODS, STATEFUL_SETS, Resource
from upswell.sandbox.control_plane import CONTROLLER_MANAGER, SCHEDULER
from upswell.sandbox.real_nodes.images import BUSYBOX
from upswell.sandbox.real_nodes.network import CONTROL_PLANE_ADDRESS
from waking.sleeper import GATE, LOADING, owner, workload


@contextlib.asynccontextmanager
async def without(rig, *components):
    for component in components:
        await rig.cluster.stop(component)
    try:
        yield
    finally:
        for component in components:
            await rig.cluster.start(component)


@side_by_side
async def test_the_first_pod_starts_where_the_request_waits_and_is_handed_over(tenant, rig):
    await tenant.sleeper()
    node = rig.cluster.nodes[1].name
    name, _ = await tenant.work(**await tenant.via_activator(node))

    assert (await tenant.settled())[name]["spec"]["nodeName"] == node
    wake = await tenant.last_wake()
    assert (wake["placement"], wake["node"]) == ("Local", node)
    assert 0 < wake["podCreated"] <= wake["addressKnown"] <= wake["firstByte"]
    assert f"request seen on {node}, pod created on {node} at" in rig.log
    _, page = await tenant.get("/metrics", address=CONTROL_PLANE_ADDRESS, port=8080)
    for phase in "pod_created", "address_known", "first_byte":
        assert f'upswell_wake_seconds_count{{phase="{phase}",placement="Local"}}' in page
    await tenant.has_taken((0, 1))
    assert (
        "nodeName" not in (await tenant.kube.get(DEPLOYMENTS.path(tenant.namespace, "web")))["spec"]["template"]["spec"]
    )


async def test_many_first_requests_on_all_nodes_make_one_pod_with_no_controller_or_scheduler_running(tenant, rig):
    await tenant.sleeper(sources=[activator_source(target=1000)], maxConcurrency=4)
    activators = [await tenant.via_activator(node.name) for node in rig.cluster.nodes]
    async with without(rig, CONTROLLER_MANAGER, SCHEDULER):
        served = await asyncio.gather(*(tenant.work(**activator) for activator in activators * 25))
        ((name, pod),) = (await tenant.pods()).items()
        assert ({it for it, _ in served}, owner(pod)) == ({name}, "PodAutoscaler")
        assert pod["metadata"]["annotations"]["controller.kubernetes.io/pod-deletion-cost"] == "2147483647"
    assert list(await tenant.settled()) == [name]


@side_by_side
async def test_further_replicas_do_not_wait_for_the_first_pod(tenant):
    await tenant.sleeper(
        body=workload(replicas=0, initContainers=[LOADING]),
        sources=[activator_source(target=2)],
        spec={"maxReplicas": 3, "behavior": {"scaleDownDelay": "1h"}},
    )
    requests = asyncio.gather(*(tenant.work() for _ in range(6)))
    await tenant.pods_are(lambda pods: sorted(map(owner, pods.values())) == ["PodAutoscaler", *["ReplicaSet"] * 2])

    async def is_counted_in():
        await tenant.open_gate()
        return await tenant.replicas("web") == 3

    await eventually(is_counted_in)
    await tenant.open_gate_until(requests)
    await tenant.settled(3)
    # The first pod is the step from 0 to 1, whenever the Deployment comes to count it.
    first, *others = (await tenant.status("web"))["scalingHistory"]
    assert (first["previousScale"], first["newScale"], others[0]["previousScale"], others[-1]["newScale"]) == (
        0,
        1,
        1,
        3,
    )
    assert first["reason"].startswith("a request is waiting; the first pod was created on")
    assert not any("a request is waiting" in it["reason"] for it in others)


@side_by_side
async def test_a_rejected_first_pod_is_deleted_and_the_scheduler_places_the_next(tenant):
    await tenant.sleeper(body=workload(replicas=0, initContainers=[LOADING]))
    request = asyncio.create_task(tenant.work())
    (rejected,) = await tenant.pods_are(bool)
    # As a kubelet reports it when another pod has taken the room first.
    failure = {"status": {"phase": "Failed", "reason": "OutOfcpu"}}
    await tenant.kube.patch(PODS.path(tenant.namespace, rejected, "status"), failure)
    await tenant.pods_are(lambda pods: rejected not in pods)
    name, _ = await tenant.open_gate_until(request)
    assert list(await tenant.settled()) == [name] != [rejected]
    assert "OutOfcpu" in (await tenant.last_wake())["reason"]


@side_by_side
async def test_the_reply_comes_when_the_pod_listens_however_long_the_services_routing_lags(tenant):
    body = workload(replicas=0, start=GATE)
    # The kubelet would call the pod Ready only after an hour, so Kubernetes never routes to it.
    body["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["successThreshold"] = 3600
    await tenant.sleeper(selector=True, body=body)
    request = asyncio.create_task(tenant.work())
    (name,) = await tenant.settled()
    assert not request.done()
    assert (await tenant.open_gate_until(request))[0] == name
    assert not is_ready((await tenant.pods())[name])


@side_by_side
async def test_a_full_node_is_passed_over(tenant, rig):
    full, other = (node.name for node in rig.cluster.nodes)
    ports = [{"name": "http", "containerPort": 8000, "hostPort": 18000}]
    await tenant.sleeper(body=workload(replicas=0, container={"ports": ports}))
    holder = {"name": "holder", "image": BUSYBOX, "ports": ports}
    await tenant.kube.create(
        PODS.path(tenant.namespace),
        {"metadata": {"name": "holder"}, "spec": {"nodeName": full, "containers": [holder]}},
    )
    await kubectl(rig.cluster, "wait", "-n", tenant.namespace, "--for=condition=PodScheduled", "pod/holder", check=True)
    await tenant.work(**await tenant.via_activator(full))
    wake = await tenant.last_wake()
    assert (wake["placement"], wake["node"]) == ("Local", other)


async def test_an_operator_killed_at_any_step_leaves_no_stray_or_doubled_pod(tenant, rig):
    steps = {"request-held": [], "pod-created": [LOADING], "deployment-scaled": []}
    await asyncio.gather(*(tenant.sleeper(it, body=workload(it, 0, initContainers=steps[it])) for it in steps))
    async with without(rig, CONTROLLER_MANAGER):  # The hand-over then waits for the ReplicaSet.
        requests = {name: asyncio.create_task(tenant.work(name=name)) for name in ("pod-created", "deployment-scaled")}
        await tenant.pods_are(bool, "pod-created")
        await tenant.reaches(1, "deployment-scaled")
        await rig.kill_operator()
        requests["request-held"] = asyncio.create_task(tenant.work(name="request-held"))
    await rig.start_operator()

    for name, request in requests.items():
        assert await tenant.open_gate_until(request, name)
        assert len(await tenant.settled(name=name)) == 1
        assert await tenant.work(name=name)


@side_by_side
@lengthy
async def test_a_template_changed_during_sleep_is_started_once_so_that_a_bad_one_shows(tenant):
    path, absent = (
        DEPLOYMENTS.path(tenant.namespace, "web"),
        {"image": "localhost/absent:1", "imagePullPolicy": "Never"},
    )
    await tenant.sleeper(idleAfter="3s")
    await tenant.kube.replace(path, workload(replicas=0, container=absent))
    assert "ErrImageNeverPull" in (await tenant.condition("Ready", "WakeFailed", "web", timeout=60))["message"]
    await tenant.asleep()

    await tenant.kube.replace(path, workload(replicas=0, version="v2"))
    await tenant.has_taken((0, 1), (1, 0), (0, 1), (1, 0))
    assert "the template changed" in (await tenant.status("web"))["scalingHistory"][2]["reason"]
    await tenant.condition("Ready", "Scaling", "web")
    await tenant.asleep()
    assert (await tenant.work())[1] == "v2"
    assert (await tenant.last_wake())["placement"] == "Local"


async def test_a_template_changed_during_the_wake_up_replaces_the_first_pod(tenant, rig):
    await tenant.sleeper()
    async with without(rig, CONTROLLER_MANAGER):
        first, _ = await tenant.work()
        await tenant.reaches(1, "web")
        await tenant.kube.replace(DEPLOYMENTS.path(tenant.namespace, "web"), workload(version="v2"))
    await tenant.pods_are(lambda pods: first not in pods)
    await tenant.serves("v2")
    await tenant.settled()


async def test_a_cordoned_or_tainted_node_is_passed_over(tenant, rig):
    waiting, other = (node.name for node in rig.cluster.nodes)
    for name, bar, lift in (
        ("cordoned", ["cordon", waiting], ["uncordon", waiting]),
        ("tainted", ["taint", "node", waiting, "gpu:NoSchedule"], ["taint", "node", waiting, "gpu-"]),
    ):
        await kubectl(rig.cluster, *bar, check=True)
        try:
            await tenant.sleeper(name)
            pod, _ = await tenant.work(**await tenant.via_activator(waiting, name))
            assert (await tenant.settled(name=name))[pod]["spec"]["nodeName"] == other
        finally:
            await kubectl(rig.cluster, *lift, check=True)


@side_by_side
async def test_what_we_cannot_place_wakes_by_ordinary_scaling_and_status_says_why(tenant):
    recreate = workload("recreate", 0)
    recreate["spec"]["strategy"] = {"type": "Recreate"}
    spread = [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {},
        }
    ]
    stateful = {"scaleTargetRef": {"kind": "StatefulSet", "name": "stateful"}}
    cases = {
        "asked": ("placement is Scheduler", {"placement": "Scheduler"}),
        "recreate": ("Recreate", {"body": recreate}),
        "spread": ("spread", {"body": workload("spread", 0, topologySpreadConstraints=spread)}),
        "stateful": (
            "the target is a StatefulSet",
            {"body": workload("stateful", 0) | {"kind": "StatefulSet"}, "resource": STATEFUL_SETS, "spec": stateful},
        ),
    }

    async def wake(name, reason, options):
        await tenant.sleeper(name, **options)
        await tenant.work(name=name)
        wake = await tenant.last_wake(name)
        assert (wake["placement"], reason in wake["reason"]) == ("Scheduler", True), wake

    await asyncio.gather(*(wake(name, *case) for name, case in cases.items()))


@side_by_side
@lengthy
async def test_a_pod_that_cannot_come_up_gives_504_a_named_cause_and_sleep_again(tenant):
    kube, namespace = tenant.kube, tenant.namespace
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    await kube.create(
        Resource("v1", "persistentvolumeclaims").path(namespace), {"metadata": {"name": "data"}, "spec": claim}
    )
    await tenant.limit({"requests.example.com/gpu": "0"})
    cases = {
        "image": ("ErrImageNeverPull", {"container": {"image": "localhost/absent:1", "imagePullPolicy": "Never"}}),
        "room": ("Insufficient cpu", {"container": {"resources": {"requests": {"cpu": "1000"}}}}),
        "quota": ("exceeded quota", {"container": {"resources": {"limits": {"example.com/gpu": "1"}}}}),
        "claim": ("unbound", {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}),
    }

    reasons = {"image": "ImagePullFailed", "quota": "PodsNotCreated"} | dict.fromkeys(
        ("room", "claim"), "PodsUnschedulable"
    )

    async def fail(name, cause, options):
        await tenant.sleeper(name, body=workload(name, 0, **options), holdTimeout="4s")
        request = asyncio.create_task(tenant.get(name=name))
        status = await tenant.until(lambda status: cause in status["activation"]["message"], name)
        assert status["activation"]["lastWake"]["placement"] == "Scheduler"
        assert (await request)[0] == 504
        ready = await tenant.condition("Ready", reasons[name], name)
        assert (ready["status"], cause in ready["message"]) == ("False", True)
        await tenant.edit(name, activation={"idleAfter": "1s"})
        await tenant.asleep(name)
        assert cause in (await tenant.condition("Ready", "WakeFailed", name))["message"]

    await asyncio.gather(*(fail(name, *case) for name, case in cases.items()))
    assert (await tenant.event("WakeStalled"))["type"] == "Warning"
    assert all("deletionTimestamp" in pod["metadata"] for pod in (await kube.get(PODS.path(namespace)))["items"])


@side_by_side
async def test_start_up_goes_on_after_the_client_has_left(tenant):
    await tenant.sleeper(body=workload(replicas=0, start=GATE), idleAfter="1s", holdTimeout="2s")
    assert (await tenant.get())[0] == 504
    assert (await tenant.condition("Ready", "RequestsTimingOut", "web"))["status"] == "False"
    (name,) = await tenant.settled()
    await asyncio.sleep(3)  # Several idle periods, in which nothing must happen.
    await tenant.edit("web", activation={"idleAfter": "1h", "holdTimeout": "1m"})
    await tenant.until(lambda status: status["observedGeneration"] == 2, "web")
    await tenant.open_gate_until(asyncio.create_task(ready_pods(tenant.kube, tenant.namespace, "web", 1)))
    assert (await tenant.work())[0] == name

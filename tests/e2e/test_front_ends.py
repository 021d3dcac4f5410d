"""What stands in front of a sleeping Service: gRPC's client, an Ingress controller, Prometheus, gateways and meshes.

These tests have a dual-stack cluster of their own, on which Upswell runs as plain processes.
"""

import asyncio
import collections
import contextlib
import socket

import aiohttp
import pytest

from e2e import prometheus
from e2e.peers import TRAEFIK, TRAEFIK_ADDRESS, Channel, ingress_controller, python_workload
from e2e.workloads import http_session
from support.cluster import CRDS, UNTHROTTLED, eventually, ready_pods, until_observed
from support.scaling import conditions
from support.side_by_side import Crowd, lengthy, side_by_side
from support.specs import activator_source
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US
from upswell.control.sweep import Scope, Sweep
from upswell.kube.client import KubeClient
from upswell.kube.resources import DEPLOYMENTS, ENDPOINT_SLICES, INFERENCE_POOLS, NAMESPACES, PODS, SERVICES, Resource
from upswell.sandbox.control_plane import CONTROLLER_MANAGER
from upswell.sandbox.credentials import self_signed
from upswell.sandbox.programs import fetch
from upswell.sandbox.real_nodes.bare_install import BareInstall
from upswell.sandbox.real_nodes.cluster import RealCluster
from waking.sleeper import own_tenant, pausing, workload

INGRESSES = Resource("networking.k8s.io/v1", "ingresses")
IDLE_SECONDS = 2
DUAL_STACK = {"ipFamilyPolicy": "RequireDualStack"}


@pytest.fixture(scope="module")
async def programs():
    return {packages.name: await fetch(packages) for packages in (TRAEFIK, prometheus.WITH_DISCOVERY)}


@pytest.fixture(scope="module")
async def rig():
    async with (
        RealCluster(flags={CONTROLLER_MANAGER: UNTHROTTLED}, dual_stack=True) as cluster,
        await KubeClient.connect(cluster.kubeconfig) as kube,
        BareInstall(cluster, kube) as install,
    ):
        yield install
        assert not any("Traceback" in process.log_text() for process in install.activators)


@pytest.fixture(scope="module")
def crowd(request, rig):
    return Crowd(request, at_once=7, tenant=lambda: own_tenant(rig))


async def sleeper(tenant, body, service, *, name="web", selector=False, **activation):
    """Returns once the Service leads to the activators, which a scrape shows without waking it."""
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
    await tenant.expose(name, selector, **service)
    await tenant.activate(name, selector, **{"idleAfter": f"{IDLE_SECONDS}s", **activation})
    await until_observed(tenant.kube, DEPLOYMENTS.path(tenant.namespace, name))
    await tenant.state("Asleep", name)
    await eventually(lambda: tenant.answers("/metrics", name), 60)


async def grpc_sleeper(tenant, port=None, environment=None, **activation):
    body = python_workload("grpc_peer.py", "serve", **environment or {})
    await sleeper(tenant, body, {"ports": [{"port": 80, "targetPort": 8000, **(port or {})}]}, **activation)
    return Channel(tenant.rig.cluster, f"{tenant.addresses['web']}:80", **environment or {})


@side_by_side
@lengthy
async def test_twelve_calls_on_one_channel_wake_an_unnamed_port_get_three_pods_and_are_drained_one_by_one(tenant):
    seen, held, release = set(), collections.defaultdict(list), collections.defaultdict(asyncio.Event)

    async def client():
        """Short calls until all three pods have answered, and then one that lasts."""
        while len(seen) < 3:
            async with channel.call() as pod:
                seen.add(pod)
                await asyncio.sleep(1)
        async with channel.call() as pod:
            held[pod].append(turn := len(held[pod]))
            await release[turn].wait()

    async with (
        await grpc_sleeper(tenant, sources=[activator_source(target=4)]) as channel,
        asyncio.TaskGroup() as calls,
    ):
        for _ in range(12):
            calls.create_task(client())
        await eventually(lambda: sum(map(len, held.values())) == 12, 180)
        assert [len(turns) for turns in held.values()] == [4, 4, 4]

        # One call is left on each pod. One pod would do, but none may go.
        for turn in 1, 2, 3:
            release[turn].set()
        await tenant.holds("Draining", "web")
        assert await tenant.replicas("web") == max(new for _, new in await tenant.steps("web")) == 3
        release[0].set()


@side_by_side
@lengthy
async def test_a_silent_call_of_five_times_idle_after_ends_whole_and_an_idle_channel_keeps_nothing_awake(tenant):
    async with await grpc_sleeper(tenant) as channel:
        async with channel.call() as first:
            await asyncio.sleep(5 * IDLE_SECONDS)
            assert await tenant.steps("web") == [(0, 1)]
        await tenant.state("Asleep")
        async with channel.call() as second:
            assert second != first


@side_by_side
async def test_grpc_over_tls_works_on_a_port_named_grpc_and_an_event_tells_of_its_cut(tenant, tmp_path_factory):
    certificate, key = self_signed(tmp_path_factory.mktemp("tls"))
    environment = {"CERTIFICATE": certificate.read_text(), "KEY": key.read_text()}
    async with await grpc_sleeper(tenant, {"name": "grpc"}, environment, idleAfter="1h") as channel:
        async with channel.call() as pod:
            await tenant.settled()
        await tenant.edit("web", activation={"idleAfter": f"{IDLE_SECONDS}s"})
        await tenant.state("Asleep")
        event = await tenant.event("ConnectionsCut")
        assert (event["type"], event["message"]) == ("Warning", f"pod {pod} is stopping with 1 open TCP connection")


@side_by_side
async def test_traefik_wakes_the_targets_of_an_ingress(tenant, programs):
    names = {"direct": True, "proxied": False}
    ports = [{"name": "admin", "port": 81, "targetPort": 8001}, {"name": "http", "port": 80, "targetPort": 8000}]
    for name, selector in names.items():
        await sleeper(tenant, workload(name, 0), {"ports": ports}, name=name, selector=selector, idleAfter="1h")
        path = {"path": "/", "pathType": "Prefix", "backend": {"service": {"name": name, "port": {"number": 80}}}}
        body = {"metadata": {"name": name}, "spec": {"rules": [{"host": name, "http": {"paths": [path]}}]}}
        await tenant.kube.create(INGRESSES.path(tenant.namespace), body)

    async def get(name, path):
        with contextlib.suppress(aiohttp.ClientConnectorError):
            url = "http://{address}:{port}".format(**TRAEFIK_ADDRESS) + path
            async with session.get(url, headers={"Host": name}) as response:
                return response.status, await response.text()

    async def wake(name):
        async def is_routed():
            return await get(name, "/metrics") == (200, "")

        await eventually(is_routed, 90)
        assert await tenant.steps(name) == []
        status, text = await get(name, "/cgi-bin/work")
        assert (status, text.partition("-")[0]) == (200, name)

    cluster = tenant.rig.cluster
    async with ingress_controller(cluster, programs["traefik"], tenant.namespace), http_session(cluster) as session:
        await asyncio.gather(*map(wake, names))


@side_by_side
async def test_prometheus_finds_the_activators_shows_them_up_and_wakes_nothing(tenant, programs, tmp_path_factory):
    """One target has its page at the usual path, and the other at the path that its source names."""
    cluster, paths = tenant.rig.cluster, {"direct": "/cgi-bin/metrics", "proxied": "/metrics"}
    await asyncio.gather(*(sleeper(tenant, workload(it, 0), {}, name=it, selector=it == "direct") for it in paths))
    async with prometheus.beta_api(cluster) as api:
        discovery = {"role": "endpointslice", "api_server": api, "namespaces": {"names": [tenant.namespace]}}
        jobs = [
            {
                "job_name": name,
                "metrics_path": path,
                "kubernetes_sd_configs": [discovery],
                "relabel_configs": [
                    {"source_labels": ["__meta_kubernetes_service_name"], "regex": name, "action": "keep"}
                ],
            }
            for name, path in paths.items()
        ]
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
        program = programs["prometheus"] / "bin" / "prometheus"
        async with prometheus.running(cluster, tmp_path_factory.mktemp("prometheus"), config, program) as server:
            await server.until("count by (job) (sum_over_time(up[5m]) >= 4)", [len(cluster.nodes)] * 2)
    assert [(await tenant.steps(name), await tenant.replicas(name)) for name in paths] == [([], 0)] * 2


@side_by_side
@lengthy
async def test_a_rolling_update_loses_no_request_to_a_server_that_finishes_its_work(tenant):
    await sleeper(tenant, python_workload("graceful_server.py", VERSION="v1"), {}, idleAfter="1h")
    await tenant.edit("web", minReplicas=2, maxReplicas=2)
    outcomes, stop = collections.Counter(), asyncio.Event()

    async def client(session):
        while not stop.is_set():
            async with session.post(f"http://{tenant.addresses['web']}/") as response:
                outcomes[response.status, (await response.text()).split()[-1]] += 1

    async def has_only(version):
        pods = (await tenant.kube.get(PODS.path(tenant.namespace)))["items"]
        versions = [pod["spec"]["containers"][0]["env"][0]["value"] for pod in pods]
        return versions == [version] * 2 and outcomes[200, version] >= 10

    cluster = tenant.rig.cluster
    await ready_pods(tenant.kube, tenant.namespace, "web", 2, timeout=90)
    async with http_session(cluster) as new, http_session(cluster, keep_alive=True) as kept, asyncio.TaskGroup() as run:
        for session in (new, kept) * 3:
            run.create_task(client(session))
        await eventually(lambda: has_only("v1"), 90, interval=0.5)
        template = python_workload("graceful_server.py", VERSION="v2")["spec"]["template"]
        await tenant.kube.patch(DEPLOYMENTS.path(tenant.namespace, "web"), {"spec": {"template": template}})
        await eventually(lambda: has_only("v2"), 120, interval=0.5)
        stop.set()
    assert outcomes.keys() == {(200, "v1"), (200, "v2")}


@side_by_side
async def test_a_client_keeps_its_pod_under_session_affinity_until_that_pod_is_being_deleted(tenant):
    await sleeper(tenant, pausing("web", 600, replicas=0), {"sessionAffinity": "ClientIP"}, idleAfter="1h")
    await tenant.edit("web", minReplicas=2)
    await ready_pods(tenant.kube, tenant.namespace, "web", 2, timeout=90)
    activator = await tenant.via_activator(tenant.rig.cluster.nodes[0].name)

    async def pods_of_ten_requests():
        return {(await tenant.work(**activator))[0] for _ in range(10)}

    (first,) = await pods_of_ten_requests()
    address = (await tenant.pods())[first]["status"]["podIP"]
    await tenant.kube.delete(PODS.path(tenant.namespace, first))

    async def has_moved():
        return (await tenant.work(**activator))[0] != first

    await eventually(has_moved)
    (second,) = await pods_of_ten_requests()
    assert second != first
    assert (await tenant.work(address=address, port=8000))[0] == first, "it could still have answered"


async def stays_awake(tenant, reason, words, name="web"):
    def says_why(status):
        able, activation = conditions(status)["AbleToSleep"], status["activation"]
        assert (able["status"], able["reason"], activation["state"]) == ("False", reason, "Awake")
        return words in able["message"] and words in activation["message"]

    await tenant.until(says_why, name, timeout=120)
    await ready_pods(tenant.kube, tenant.namespace, name, 1, timeout=90)


@side_by_side
@lengthy
async def test_an_inference_pool_of_either_group_wakes_its_target_until_its_crd_goes(tenant):
    async def story(kind, name, selector):
        group, version = kind.api_version.split("/")
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        crd = {
            "metadata": {"name": str(kind), "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": "InferencePool", "plural": kind.plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        await tenant.kube.create(CRDS.path(), crd)
        body = workload(name, 0)
        body["spec"]["template"]["metadata"]["labels"]["model"] = name
        await sleeper(tenant, body, {}, name=name)
        pool = {"apiVersion": kind.api_version, "kind": "InferencePool", "metadata": {"name": f"{name}-pool"}}
        await eventually(lambda: tenant.kube.create(kind.path(tenant.namespace), pool | {"spec": selector}))
        await stays_awake(tenant, "InferencePool", f"the InferencePool {name}-pool selects the pods", name)
        await tenant.kube.delete(CRDS.path(name=str(kind)))
        await tenant.state("Asleep", name, timeout=90)

    await asyncio.gather(
        story(INFERENCE_POOLS[0], "new", {"selector": {"matchLabels": {"model": "new"}}}),
        story(INFERENCE_POOLS[1], "old", {"selector": {"model": "old"}}),
    )


@side_by_side
async def test_ambient_mode_wakes_the_targets_that_have_not_opted_out(tenant):
    exempt = workload("exempt", 0)
    exempt["spec"]["template"]["metadata"]["labels"]["istio.io/dataplane-mode"] = "none"
    await asyncio.gather(sleeper(tenant, workload(replicas=0), {}), sleeper(tenant, exempt, {}, name="exempt"))

    async def label(mode):
        labels = {"istio.io/dataplane-mode": mode}
        await tenant.kube.patch(NAMESPACES.path(name=tenant.namespace), {"metadata": {"labels": labels}})

    await label("ambient")
    await stays_awake(tenant, "AmbientMesh", "ambient mode")
    await label(None)
    await tenant.state("Asleep")
    assert await tenant.steps("exempt") == []


@side_by_side
async def test_a_pod_that_takes_connections_and_closes_them_as_a_strict_mesh_does_stays_awake(tenant):
    closing = {"command": ["nc", "-ll", "-p", "8000", "-e", "true"], "readinessProbe": None}
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(container=closing))
    await tenant.expose()
    await tenant.activate()
    await stays_awake(tenant, "PodsUnreachable", "gives no HTTP reply")
    assert await tenant.steps("web") == []


async def slices(tenant, name="web"):
    ours = {"labelSelector": f"{MANAGED_BY}={US},{SERVICE_NAME}={name}"}
    found = (await tenant.kube.get(ENDPOINT_SLICES.path(tenant.namespace), ours))["items"]
    return {it["addressType"]: it for it in found}


async def until_families(tenant, *families, name="web"):
    async def has_them():
        return set(await slices(tenant, name)) == set(families)

    await eventually(has_them, 90)


async def get_by_family(tenant, family, path, timeout=3):
    cluster, service = tenant.rig.cluster, await tenant.kube.get(SERVICES.path(tenant.namespace, "web"))
    address = dict(zip(service["spec"]["ipFamilies"], service["spec"]["clusterIPs"], strict=True))[family]
    host, kind = (f"[{address}]", socket.AF_INET6) if family == "IPv6" else (address, socket.AF_INET)
    connector = aiohttp.TCPConnector(socket_factory=lambda _: cluster.socket(cluster.nodes[0], kind))
    with contextlib.suppress(aiohttp.ClientConnectorError, TimeoutError):
        async with (
            asyncio.timeout(timeout),
            aiohttp.ClientSession(connector=connector) as session,
            session.get(f"http://{host}{path}") as reply,
        ):
            return reply.status == 200


@side_by_side
@lengthy
async def test_a_dual_stack_service_wakes_by_its_second_family_and_keeps_no_slice_that_it_does_not_need(tenant):
    await sleeper(tenant, workload(replicas=0), DUAL_STACK, selector=True)
    await eventually(lambda: get_by_family(tenant, "IPv6", "/metrics"), 60)
    assert await tenant.steps("web") == []
    await tenant.edit("web", activation={"idleAfter": "1h"})
    assert await get_by_family(tenant, "IPv6", "/cgi-bin/work", timeout=120)

    async def is_served_directly():
        return [it.get("endpoints") or [] for it in (await slices(tenant)).values()] == [[], []]

    await eventually(is_served_directly, 90)
    path = SERVICES.path(tenant.namespace, "web")
    await tenant.kube.patch(path, {"spec": {"ipFamilyPolicy": "SingleStack"}})
    await until_families(tenant, "IPv4")
    await tenant.kube.patch(path, {"spec": DUAL_STACK})
    await until_families(tenant, "IPv4", "IPv6")
    await tenant.delete("web")
    await until_families(tenant)


async def test_a_new_leader_adds_the_second_family_to_a_lone_slice_and_the_sweep_removes_both(rig):
    """Earlier releases wrote a slice only for the first family."""
    async with own_tenant(rig) as tenant:
        await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload(replicas=0))
        await tenant.expose(**DUAL_STACK, ipFamilies=["IPv6", "IPv4"])
        await tenant.activate(idleAfter="1h")
        await until_families(tenant, "IPv4", "IPv6")
        await rig.kill_operator()
        before = await slices(tenant)
        await tenant.kube.delete(ENDPOINT_SLICES.path(tenant.namespace, before["IPv4"]["metadata"]["name"]))

        await rig.start_operator()
        await until_families(tenant, "IPv4", "IPv6")
        after = await slices(tenant)
        assert after["IPv6"]["metadata"]["uid"] == before["IPv6"]["metadata"]["uid"]
        assert after["IPv4"]["ports"] == after["IPv6"]["ports"] == before["IPv6"]["ports"]
        assert await tenant.replicas("web") == 0

        await rig.kill_operator()
        here = Scope([tenant.namespace])
        report = await Sweep(rig.kube, None, timeout=90, propagation_delay=0).run(here, here, stop=None)
        assert (report.removed, report.not_ready, await slices(tenant)) == ({f"{tenant.namespace}/web"}, set(), {})
        for family in "IPv4", "IPv6":
            await eventually(lambda family=family: get_by_family(tenant, family, "/cgi-bin/work"), 60)

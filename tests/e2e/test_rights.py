"""What the chart's roles allow, as the API server judges it."""

import time

import pytest

from e2e.release import NAMESPACE, Release
from e2e.workloads import create_idlers, create_pod_for_upswell
from support.cluster import eventually, fresh_namespace, kubectl, ready_pods
from support.side_by_side import side_by_side
from upswell.kube.resources import AUTOSCALERS, CAPACITY_POOLS, DEPLOYMENTS, REVISION_SETS, Resource

REVIEWS = Resource("authorization.k8s.io/v1", "subjectaccessreviews")
WAKING = [
    "create pods",
    "delete pods",
    "patch pods",
    "patch pods/resize",
    "patch services",
    "create endpointslices.discovery.k8s.io",
]
SHIPPING = ["create deployments.apps", "delete deployments.apps", "delete services", f"patch {AUTOSCALERS}"]
PLACING = ["create pods/binding", "create pods/eviction", "patch pods/status"]
SCALING = ["update deployments.apps/scale", "update fleets.example.com/scale", f"list {AUTOSCALERS}", "list pods"]
POOLING = [f"watch {CAPACITY_POOLS}", f"patch {CAPACITY_POOLS}/status", "watch priorityclasses.scheduling.k8s.io"]
EDITING_POOLS = [f"{verb} {CAPACITY_POOLS}" for verb in ("create", "patch", "delete")]
NEVER = [
    "get secrets",
    "get configmaps",
    "create pods/exec",
    "patch deployments.apps",
    f"patch {REVISION_SETS}",
    f"update {REVISION_SETS}/finalizers",
    "update leases.coordination.k8s.io",
]


async def allowed(kube, user, namespace, rights, name=""):
    """Those of the rights, each written "verb resource.group/subresource", that the user has."""
    granted = []
    for right in rights:
        verb, path = right.split()
        kind, _, subresource = path.partition("/")
        resource, _, group = kind.partition(".")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        spec = {"user": user, "resourceAttributes": asked | {"namespace": namespace, "name": name}}
        if (await kube.create(REVIEWS.path(), {"spec": spec}))["status"]["allowed"]:
            granted.append(right)
    return granted


def account(release):
    return f"system:serviceaccount:{NAMESPACE}:{release.name}"


@pytest.mark.parametrize(("role", "verbs"), [("view", 1), ("edit", 3), ("admin", 3)])
async def test_the_built_in_roles_cover_our_kinds(cluster, kube, release, namespace, role, verbs):
    await kubectl(
        cluster, "-n", namespace, "create", "rolebinding", "it", f"--clusterrole={role}", "--user=u", check=True
    )

    async def has_just_those():
        for kind in AUTOSCALERS, REVISION_SETS:
            rights = [f"list {kind}", f"create {kind}", f"delete {kind}", f"patch {kind}/status"]
            assert await allowed(kube, "u", namespace, rights) == rights[:verbs]
        return True

    await eventually(has_just_those)
    assert await allowed(kube, "u", namespace, [f"get {CAPACITY_POOLS}", *POOLING, *EDITING_POOLS]) == []


@side_by_side
async def test_two_releases_divide_a_cluster(cluster, kube, helm, audit, spare):
    (red, reds), blue = spare, Release(cluster, kube, helm, "upswell-blue")
    started = time.time()
    async with fresh_namespace(kube) as blues, fresh_namespace(kube) as nobodys:
        await blue.apply(replicas=1, watchNamespaces=[blues], crds={"install": False})
        try:
            await red.leader()
            blue_pod = await blue.leader()
            for namespace in nobodys, blues, reds:
                await create_idlers(kube, namespace, at_least=2)
                await create_pod_for_upswell(kube, namespace)
            await ready_pods(kube, reds, "placed", 1)
            for namespace in reds, blues:
                await ready_pods(kube, namespace, "idlers", 2)

            writes = (call for call in audit.writes(started) if call.account in (red.name, blue.name))
            ours = [call for call in writes if call.namespace not in ("", NAMESPACE)]
            assert {(call.namespace, call.account) for call in ours} == {(reds, red.name), (blues, blue.name)}
            assert [call.namespace for call in ours if call.resource == "pods/binding"] == [reds]
            assert (await kube.get(DEPLOYMENTS.path(nobodys, "idlers")))["spec"]["replicas"] == 1
            assert not [call for call in audit.refusals(blue.name, started) if call.pod == blue_pod]

            everything = [*WAKING, *SHIPPING, *PLACING, *SCALING, *NEVER]
            assert await allowed(kube, account(red), reds, everything) == WAKING + SHIPPING + PLACING + SCALING
            assert await allowed(kube, account(red), blues, everything) == ["list pods"]
            assert await allowed(kube, account(blue), blues, everything) == SCALING
            assert await allowed(kube, account(blue), reds, everything) == []
            assert await allowed(kube, f"{account(red)}-activator", reds, everything) == []
            assert await allowed(kube, account(blue), "", ["list nodes", *POOLING]) == []
            assert await allowed(kube, account(red), "", POOLING + EDITING_POOLS) == POOLING
            assert await allowed(kube, account(blue), NAMESPACE, NEVER, name=red.name) == []
        finally:
            await blue.print_logs()
            await blue.helm("uninstall")

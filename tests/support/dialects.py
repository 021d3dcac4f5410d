"""A control plane with the chart installed, and an operator process that has just the chart's rights."""

import contextlib
from dataclasses import dataclass

from support.cluster import (
    CRDS,
    UNTHROTTLED,
    deployment,
    eventually,
    fresh_namespace,
    kubectl,
    operator_process,
    ready_pods,
)
from support.helm import CHART, Helm
from support.metrics_apis import MetricsApis, metrics_apis
from support.scaling import Tenant
from support.specs import autoscaler
from upswell.api import aibrix
from upswell.kube.client import KubeClient
from upswell.kube.resources import AIBRIX_AUTOSCALERS, PODS, Resource
from upswell.sandbox.cluster import Sandbox
from upswell.sandbox.control_plane import CONTROLLER_MANAGER
from upswell.sandbox.operator_process import Operator

ORCHESTRATION = "orchestration.aibrix.ai/v1alpha1"
STORM_SERVICES = Resource(ORCHESTRATION, "stormservices")
RAY_FLEETS = Resource(ORCHESTRATION, "rayclusterfleets")
GROUP_INDEX = "stormservice.orchestration.aibrix.ai/pod-group-index"
VALUES = {"replicas": 0, "aibrix": {"enabled": True}, "secrets": {"namespaces": ["*"], "names": ["login", "other"]}}


@dataclass
class Installation:
    cluster: Sandbox
    kube: KubeClient
    helm: Helm
    apis: MetricsApis
    operator: Operator

    async def upgrade(self):
        await self.helm.run("upgrade", "upswell", CHART, values=VALUES)

    @contextlib.asynccontextmanager
    async def tenant(self):
        async with fresh_namespace(self.kube) as namespace:
            yield DialectTenant(self.kube, namespace)


@contextlib.asynccontextmanager
async def installation(folder):
    flags = {CONTROLLER_MANAGER: ["--horizontal-pod-autoscaler-sync-period=1s", *UNTHROTTLED]}
    async with Sandbox(flags=flags) as cluster, await KubeClient.connect(cluster.kubeconfig) as kube:
        helm = await Helm.create(folder, cluster.kubeconfig)
        await helm.run("install", "upswell", CHART, "--take-ownership", "--force-conflicts", values=VALUES)
        for resource, kind in (STORM_SERVICES, "StormService"), (RAY_FLEETS, "RayClusterFleet"):
            await kube.create(CRDS.path(), minimal_crd(resource, kind))
        for resource in AIBRIX_AUTOSCALERS, STORM_SERVICES, RAY_FLEETS:
            await eventually(lambda resource=resource: kube.get(resource.path()))
        token = (await kubectl(cluster, "create", "token", "upswell", check=True)).stdout.strip()
        cluster.control_plane.credentials.write_kubeconfig(folder / "config", kube.server, token)
        flags = "--aibrix", "--allow-local-endpoints", "--no-placement"
        async with metrics_apis(kube) as apis, operator_process(folder / "config", *flags) as operator:
            yield Installation(cluster, kube, helm, apis, operator)
        assert "Traceback" not in operator.log


def minimal_crd(resource, kind):
    paths = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.scalingTargetSelector",
    }
    version = {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "subresources": {"scale": paths},
    }
    names = {"plural": resource.plural, "kind": kind}
    spec = {"group": resource.group, "scope": "Namespaced", "names": names, "versions": [version]}
    return {"metadata": {"name": str(resource)}, "spec": spec}


def aibrix_autoscaler(*sources, annotations=None, labels=None, **fields):
    body = autoscaler(*sources, **{"scalingStrategy": "KPA", **fields}) | {"apiVersion": aibrix.API_VERSION}
    body["metadata"] |= {"annotations": annotations or {}, "labels": labels or {}}
    return body


class DialectTenant(Tenant):
    """No controller serves StormServices or RayClusterFleets here, so their pods are made one by one."""

    async def apply(self, body):
        resource = Resource(body["apiVersion"], "podautoscalers")
        metadata = body["metadata"] | {"namespace": self.namespace}
        return await self.kube.create(resource.path(self.namespace), body | {"metadata": metadata})

    async def status(self, name="chat"):
        theirs = await self.kube.get(
            AIBRIX_AUTOSCALERS.path(self.namespace), {"fieldSelector": f"metadata.name={name}"}
        )
        return theirs["items"][0].get("status", {}) if theirs["items"] else await super().status(name)

    async def add_pods(self, app, *pods):
        """Each is its labels and its metrics page."""
        for number, (labels, page) in enumerate(pods):
            pod = deployment(app, annotations={"startup-seconds": 0, "metrics-page": page})["spec"]["template"]
            pod["metadata"] |= {"name": f"{app}-{number}", "labels": {"app": app, **labels}}
            await self.kube.create(PODS.path(self.namespace), pod)
        await ready_pods(self.kube, self.namespace, app, len(pods))

    async def add_storm_service(self, name, roles, **spec):
        spec = {"replicas": 1, "template": {"spec": {"roles": roles}}, **spec}
        body = {"apiVersion": ORCHESTRATION, "kind": "StormService", "metadata": {"name": name}, "spec": spec}
        await self.kube.create(STORM_SERVICES.path(self.namespace), body)

    async def add_ray_fleet(self, name, head_page, worker_page):
        spec = {"replicas": 1, "selector": {"matchLabels": {"app": name}}}
        status = {"replicas": 1, "scalingTargetSelector": f"app={name},ray.io/node-type=head"}
        body = {"apiVersion": ORCHESTRATION, "kind": "RayClusterFleet", "metadata": {"name": name}}
        await self.kube.create(RAY_FLEETS.path(self.namespace), body | {"spec": spec, "status": status})
        await self.add_pods(
            name, ({"ray.io/node-type": "head"}, head_page), ({"ray.io/node-type": "worker"}, worker_page)
        )

    async def roles_reach(self, name, **counts):
        async def have_counts():
            spec = (await self.kube.get(STORM_SERVICES.path(self.namespace, name)))["spec"]
            found = {role["name"]: role["replicas"] for role in spec["template"]["spec"]["roles"]}
            assert found | {"sets": spec["replicas"]} == counts
            return True

        await eventually(have_counts)


def role_pod(service, role, page, group_index=None):
    labels = {"storm-service-name": service, "role-name": role}
    return labels | ({} if group_index is None else {GROUP_INDEX: str(group_index)}), page

"""A Deployment's current ReplicaSet, and a pod made from its template."""

import asyncio
import hashlib
from dataclasses import dataclass

from upswell.api.autoscaler import API_VERSION, KIND
from upswell.cache.targets import is_observed
from upswell.kube.client import Json, KubeClient
from upswell.kube.informer import Identity
from upswell.kube.resources import DEPLOYMENTS, REPLICA_SETS
from upswell.placement.records import controller_uid
from upswell.sources.pod_lifecycle import DELETION_COST, OUR_COST
from upswell.sources.pods import Pod

TEMPLATE_HASH = "pod-template-hash"
HIGHEST_COST = str(2**31 - 1)
BEACON = "upswell-beacon"
_BEACON_USER = 65532


@dataclass(frozen=True, slots=True)
class Rollout:
    """A Deployment and its current ReplicaSet, as just read."""

    deployment: Json
    replica_set: Json | None
    """The one that the Deployment controls and that has its present template."""

    @property
    def fallback_reason(self) -> str | None:
        """Why a pod of our own would not be exactly what the Deployment would make."""
        deployment, name = self.deployment, self.deployment["metadata"]["name"]
        if "deletionTimestamp" in deployment["metadata"]:
            return f"Deployment/{name} is being deleted"
        if self.replica_set is None or not is_observed(deployment):
            return f"the latest change to Deployment/{name} has no ReplicaSet yet"
        if deployment["spec"].get("replicas", 0) > 0:
            return f"Deployment/{name} has been scaled up already"
        if deployment["spec"].get("strategy", {}).get("type") == "Recreate":
            return "the Recreate strategy forbids the second pod that a hand-over briefly makes"
        return None


async def read_rollout(client: KubeClient, namespace: str, name: str, selector: str) -> Rollout:
    deployment, listed = await asyncio.gather(
        client.get(DEPLOYMENTS.path(namespace, name), timeout=3),
        client.get(REPLICA_SETS.path(namespace), {"labelSelector": selector}, timeout=3),
    )
    current = [
        replica_set
        for replica_set in listed["items"]
        if controller_uid(replica_set) == deployment["metadata"]["uid"]
        and "deletionTimestamp" not in replica_set["metadata"]
        and _unhashed(replica_set["spec"]["template"]) == _unhashed(deployment["spec"]["template"])
    ]
    return Rollout(deployment, min(current, key=lambda it: it["metadata"]["creationTimestamp"], default=None))


def manifest(deployment: Json, replica_set: Json, owner: Identity) -> Json:
    """The PodAutoscaler is its controller, or the ReplicaSet would adopt it and, being at zero, kill it."""
    template = replica_set["spec"]["template"]
    # One name for each sleep, so that a second try, even by another owner, cannot make a second pod.
    sleep = f"{deployment['metadata']['uid']}/{deployment['metadata']['generation']}"
    name = f"{replica_set['metadata']['name'][:57].rstrip('.-')}-{hashlib.sha256(sleep.encode()).hexdigest()[:5]}"
    cost = {DELETION_COST: HIGHEST_COST, OUR_COST: HIGHEST_COST}
    controller = {"apiVersion": API_VERSION, "kind": KIND, "name": owner.name, "uid": owner.uid, "controller": True}
    metadata = {
        "name": name,
        "labels": template["metadata"]["labels"],
        "annotations": template["metadata"].get("annotations", {}) | cost,
        "finalizers": template["metadata"].get("finalizers", []),
        "ownerReferences": [controller],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def new_owner(pod: Pod, replica_set: Json) -> list[Json]:
    """The patch that hands a first pod to its ReplicaSet. It fails if anyone else has taken the pod."""
    metadata = replica_set["metadata"]
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": metadata["name"], "uid": metadata["uid"]}
    return [
        {"op": "test", "path": "/metadata/uid", "value": pod.uid},
        {"op": "test", "path": "/metadata/ownerReferences/0/uid", "value": pod.lifecycle.woken_by},
        {"op": "replace", "path": "/metadata/ownerReferences/0", "value": owner | {"controller": True}},
    ]


def with_beacon(pod: Json, image: str, command: list[str]) -> Json:
    """It comes last, so that the pod's own containers start first and stay the default for kubectl."""
    amounts = {"cpu": "10m", "memory": "16Mi"}
    # Compiling a profile delays the first byte. A namespace that demands one has demanded it of the pod's own too.
    seccomp = {"seccompProfile": {"type": "RuntimeDefault"}} if _names_seccomp_profile(pod["spec"]) else {}
    # The user is the image's, or the one that the pod or the platform assigns, since OpenShift refuses any other.
    user = {"runAsUser": _BEACON_USER} if pod["spec"].get("securityContext", {}).get("runAsUser") == 0 else {}
    beacon = {
        "name": BEACON,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "resources": {"requests": amounts, "limits": {"cpu": "1", "memory": "32Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            **user,
            **seccomp,
        },
    }
    return pod | {"spec": pod["spec"] | {"containers": [*pod["spec"]["containers"], beacon]}}


def _names_seccomp_profile(spec: Json) -> bool:
    return any("seccompProfile" in part.get("securityContext", {}) for part in (spec, *spec["containers"]))


def _unhashed(template: Json) -> Json:
    labels = {key: value for key, value in template["metadata"].get("labels", {}).items() if key != TEMPLATE_HASH}
    return template | {"metadata": template["metadata"] | {"labels": labels}}

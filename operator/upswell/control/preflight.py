"""Before anything starts: is the API server there, is the CRD installed, and do we have our rights?"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from upswell.control.link.trust import TOKEN_REVIEWS
from upswell.control.options import ActivationOptions, Options
from upswell.control.service_selector import ENDPOINTS
from upswell.kube.client import ApiError, KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.resources import (
    AIBRIX_AUTOSCALERS,
    AUTOSCALERS,
    BUDGETS,
    CAPACITY_POOLS,
    CSI_NODES,
    DEPLOYMENTS,
    ENDPOINT_SLICES,
    EVENTS,
    HPAS,
    INFERENCE_POOLS,
    LEASES,
    NAMESPACES,
    NETWORK_POLICIES,
    NODES,
    PODS,
    PRIORITY_CLASSES,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    REVISION_SETS,
    SERVICES,
    STATEFUL_SETS,
    VOLUME_ATTACHMENTS,
    VOLUME_CLAIMS,
    VOLUMES,
    Resource,
    version_path,
)

_REVIEWS = Resource("authorization.k8s.io/v1", "selfsubjectaccessreviews")
_GRANT = "grant that, as the Helm chart does"
_MOST_NAMED = 3
_PLACEMENT_READS = (
    BUDGETS,
    CSI_NODES,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    VOLUME_ATTACHMENTS,
    VOLUME_CLAIMS,
    VOLUMES,
)


class Permission(NamedTuple):
    """Something that the operator must be allowed to do, and how to allow it."""

    verb: str
    resource: Resource
    namespace: str = ""
    subresource: str = ""
    name: str = ""
    fix: str = _GRANT

    def __str__(self) -> str:
        part = f"/{self.subresource}" if self.subresource else ""
        return f"{self.verb} {self.resource}{part} {f'in {self.namespace}' if self.namespace else 'cluster-wide'}"


async def find_obstacle(client: KubeClient, options: Options, lease_namespace: str) -> str | None:
    """One line with the cause and the fix, or None if all is well."""
    try:
        if not await serves(client, AUTOSCALERS):
            return (
                f"the CRD {AUTOSCALERS} is not installed; install the Helm chart with crds.install=true, "
                "or run: kubectl apply -f crds/"
            )
        rights = list(_rights(options, lease_namespace))
        granted = await asyncio.gather(*(is_granted(client, right) for right in rights))
    except KubeError as error:
        rejected = isinstance(error, ApiError) and error.status in (401, 403)
        if rejected:
            return (
                f"the API server refuses our credentials: {error}; check the kubeconfig's user or the service account"
            )
        return f"{error}; check that the API server is up, and that the address and the network path to it are right"
    missing = [right for right, allowed in zip(rights, granted, strict=True) if not allowed]
    if not missing:
        return None
    more = f" and {len(missing) - _MOST_NAMED} more" if len(missing) > _MOST_NAMED else ""
    return f"missing the right to {', '.join(map(str, missing[:_MOST_NAMED]))}{more}; {missing[0].fix}"


async def serves(client: KubeClient, resource: Resource) -> bool:
    with ignoring(404):
        served = await client.get(version_path(resource.api_version), timeout=5)
        return any(entry["name"] == resource.plural for entry in served["resources"])
    return False


def _rights(options: Options, lease_namespace: str) -> Iterator[Permission]:
    for namespace in options.namespaces or ("",):
        # The RevisionSet's CRD may be missing, but without the right, its watch is refused before it can find that out.
        for resource in (AUTOSCALERS, REVISION_SETS, PODS, SERVICES, HPAS, DEPLOYMENTS, STATEFUL_SETS):
            yield from (Permission(verb, resource, namespace) for verb in ("list", "watch"))
        yield Permission("get", REVISION_SETS, namespace)
        yield from (Permission("patch", resource, namespace, "status") for resource in (AUTOSCALERS, REVISION_SETS))
        yield from (Permission(verb, DEPLOYMENTS, namespace, "scale") for verb in ("get", "update"))
        yield Permission("create", EVENTS, namespace)
    if options.leader_election:
        yield from (Permission(verb, LEASES, lease_namespace) for verb in ("create", "list", "watch"))
        for name in options.lease_name, f"{options.lease_name}-shard-{options.shards - 1}":
            yield from (Permission(verb, LEASES, lease_namespace, name=name) for verb in ("get", "update"))
    if options.placement:
        fix = "grant that (in the chart: placement.enabled=true), or pass --no-placement"
        # The CapacityPool's CRD may be missing too.
        for resource in NODES, PODS, NAMESPACES, *_PLACEMENT_READS, CAPACITY_POOLS, PRIORITY_CLASSES:
            yield from (Permission(verb, resource, fix=fix) for verb in ("list", "watch"))
        yield Permission("patch", CAPACITY_POOLS, subresource="status", fix=fix)
        for namespace in options.namespaces or ("",):
            yield from (Permission("get", kind, namespace, fix=fix) for kind in (DEPLOYMENTS, STATEFUL_SETS))
            for verb, part in ("get", ""), ("create", "binding"), ("create", "eviction"), ("patch", "status"):
                yield Permission(verb, PODS, namespace, part, fix=fix)
    if options.aibrix:
        yield from _aibrix_rights(options.namespaces)
    if options.activation:
        yield from _activation_rights(options.activation)


def _aibrix_rights(namespaces: tuple[str, ...]) -> Iterator[Permission]:
    fix = "grant that (in the chart: aibrix.enabled=true), or drop --aibrix"
    for namespace in namespaces or ("",):
        for verb, part in ("list", ""), ("watch", ""), ("patch", "status"):
            yield Permission(verb, AIBRIX_AUTOSCALERS, namespace, part, fix=fix)


def _activation_rights(options: ActivationOptions) -> Iterator[Permission]:
    fix = "grant that (in the chart: activation.namespaces)"
    yield Permission("create", TOKEN_REVIEWS, fix=fix)
    yield Permission("get", PODS, options.activator_namespace, fix=fix)
    yield from (Permission(verb, NAMESPACES, fix=fix) for verb in ("list", "watch"))
    if options.network_policies:
        scopes = [(PODS, ""), (NODES, ""), *((NETWORK_POLICIES, it) for it in options.namespaces or ("",))]
        instead = f"{fix}, or pass --no-network-policies"
        yield from (Permission(verb, *scope, fix=instead) for scope in scopes for verb in ("list", "watch"))
    for namespace in options.namespaces or ("",):
        for kind in SERVICES, AUTOSCALERS:
            yield from (Permission(verb, kind, namespace, fix=fix) for verb in ("get", "create", "patch", "delete"))
        yield from (Permission(verb, DEPLOYMENTS, namespace, fix=fix) for verb in ("get", "create", "delete"))
        yield from (
            Permission(verb, kind, namespace, fix=fix) for kind in INFERENCE_POOLS for verb in ("list", "watch")
        )
        yield from (Permission(verb, ENDPOINTS, namespace, fix=fix) for verb in ("get", "delete"))
        yield from (
            Permission(verb, ENDPOINT_SLICES, namespace, fix=fix) for verb in ("watch", "create", "patch", "delete")
        )


async def is_granted(client: KubeClient, right: Permission) -> bool:
    attributes = {
        "verb": right.verb,
        "group": right.resource.group,
        "resource": right.resource.plural,
        "subresource": right.subresource,
        "namespace": right.namespace,
        "name": right.name,
    }
    review = await client.create(_REVIEWS.path(), {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])

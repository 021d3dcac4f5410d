"""A Service that has no selector: giving it one when the activators leave, and clearing what an old one left behind."""

import json
from collections.abc import Mapping

from upswell.api.selectors import Selector
from upswell.cache.services import ADDED_SELECTOR, has_our_selector
from upswell.kube.client import Json, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import ENDPOINT_SLICES, SERVICES, Resource

ENDPOINTS = Resource("v1", "endpoints")
_KUBERNETES_SLICES = "endpointslice.kubernetes.io/managed-by=endpointslice-controller.k8s.io"


async def restore_selector(
    client: KubeClient, service: Identity, selector: Selector, pod_labels: Mapping[str, str]
) -> bool:
    """Give a Service that has no selector its target's. False if the Service is left without one.

    That happens if its selector could match other pods, or would make Kubernetes overwrite hand-written Endpoints.
    """
    body = await read_current(client, SERVICES, service)
    if not body or body["spec"].get("selector"):
        return True
    # A Service can only ask for exact values, so any other requirement is narrowed to the value that the pod has.
    wanted = (it for it in selector.requirements if not it.negated)
    labels = {**pod_labels, **{it.key: min(it.values) for it in wanted if it.values and len(it.values) == 1}}
    exact = {it.key: labels[it.key] for it in selector.requirements if it.key in labels}
    if not exact or any(it.key not in exact for it in selector.requirements) or not selector.matches(exact):
        return False
    if _is_hand_written(await read_current(client, ENDPOINTS, service), await kubernetes_slices(client, service)):
        return False
    await _write(client, body, {"selector": exact}, json.dumps(exact, sort_keys=True))
    return True


async def remove_selector(client: KubeClient, service: Identity) -> None:
    """Take off the selector that we gave. From one that has become the user's, only the annotation goes."""
    body = await read_current(client, SERVICES, service)
    if body and ADDED_SELECTOR in body["metadata"].get("annotations", ()):
        await _write(client, body, {"selector": None} if has_our_selector(body) else {}, None)


async def clear_stale_endpoints(client: KubeClient, service: Identity) -> None:
    """Delete the Endpoints and slices that Kubernetes stopped updating when the Service lost its selector.

    The slices that mirror the Endpoints go with them. If a selector comes back meanwhile, Kubernetes makes all anew.
    """
    endpoints, slices = await read_current(client, ENDPOINTS, service), await kubernetes_slices(client, service)
    body = await read_current(client, SERVICES, service)
    if not body or body["spec"].get("selector"):
        return
    stale = [(ENDPOINTS, endpoints)] if endpoints.get("subsets") and not _is_hand_written(endpoints, slices) else []
    for resource, item in *stale, *((ENDPOINT_SLICES, it) for it in slices):
        unchanged = {"preconditions": {"resourceVersion": item["metadata"]["resourceVersion"]}}
        with ignoring(404, 409):
            await client.delete(resource.path(service.namespace, item["metadata"]["name"]), unchanged)


async def kubernetes_slices(client: KubeClient, service: Identity) -> list[Json]:
    """The slices that Kubernetes made from the Service's selector."""
    labels = f"kubernetes.io/service-name={service.name},{_KUBERNETES_SLICES}"
    return list((await client.get(ENDPOINT_SLICES.path(service.namespace), {"labelSelector": labels}))["items"])


def _is_hand_written(endpoints: Json, slices: list[Json]) -> bool:
    """No label tells this, since Kubernetes' own survives an edit. Its slices show a name for it, such as k3s."""
    kubernetes = {"kube-controller-manager", *(_writer(it, "f:endpoints") for it in slices)} - {None}
    return bool(endpoints.get("subsets")) and _writer(endpoints, "f:subsets") not in kubernetes


def _writer(body: Json, field: str) -> str | None:
    return next((it["manager"] for it in body["metadata"].get("managedFields", ()) if field in it["fieldsV1"]), None)


async def read_current(client: KubeClient, resource: Resource, service: Identity) -> Json:
    """Empty if it is gone, or is a later Service of the same name."""
    with ignoring(404):
        body = await client.get(resource.path(service.namespace, service.name))
        return body if resource is ENDPOINTS or Identity.of(body) == service else {}
    return {}


async def _write(client: KubeClient, body: Json, spec: Json, annotation: str | None) -> None:
    """The version makes this fail with a conflict if the user has just edited the Service."""
    metadata = {"resourceVersion": body["metadata"]["resourceVersion"], "annotations": {ADDED_SELECTOR: annotation}}
    await client.patch(SERVICES.path(*Identity.of(body)[:2]), {"metadata": metadata, "spec": spec})

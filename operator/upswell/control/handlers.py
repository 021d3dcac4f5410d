"""Every kopf handler. They only record and enqueue: none writes, or returns a result for kopf to store.

An event's object is emptied once it has been handled, so a handler may keep its parts but not the object itself.
"""

from typing import Any, cast

import kopf

from upswell.cache.autoscalers import AutoscalerCache
from upswell.control.autoscaler.controller import AutoscalerController
from upswell.control.installations import Installations
from upswell.control.scalers import MultiScaler
from upswell.control.scheduler.controller import PENDING_PODS, Scheduler
from upswell.control.sharding.ownership import Ownership
from upswell.kube.client import Json
from upswell.kube.resources import Resource


def watch_autoscalers(
    registry: kopf.OperatorRegistry,
    resource: Resource,
    autoscalers: AutoscalerCache,
    scalers: MultiScaler,
    installations: Installations,
    ownership: Ownership,
    controller: AutoscalerController,
) -> None:
    """A PodAutoscaler gets a Scaler for each of its metrics, and a reconciler that feeds them and acts on them."""

    @kopf.on.event(resource.api_version, resource.plural, registry=registry)
    async def on_autoscaler(event: kopf.RawEvent, **_: Any) -> None:
        body = cast(Json, event["object"])
        if event["type"] == "DELETED":
            autoscalers.drop(body["metadata"]["uid"])  # Its subscribers drop the scalers and the reconciler.
            return
        autoscaler = autoscalers.observe(resource, body)
        installations.observe(autoscaler)
        if ownership.of_autoscaler(autoscaler):
            scalers.sync(autoscaler)  # One Scaler for each (namespace, name, metric).
        else:
            scalers.drop(autoscaler)
        controller.sync(autoscaler)


def watch_pods(registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, scheduler: Scheduler) -> None:
    """A pending pod goes to the scheduler, whose binder sets its `spec.nodeName`."""
    # kopf spends about a millisecond on each event, so the API server sends it only the pods that wait for us.
    settings.watching.field_selectors["v1", "pods"] = PENDING_PODS

    def is_new(**cause: Any) -> bool:
        # A pod that gets its node leaves the selection, which looks like a deletion.
        return cause["event"]["type"] != "DELETED" and scheduler.is_new(cause["event"]["object"])

    @kopf.on.event("v1", "pods", registry=registry, when=is_new)
    async def on_pending_pod(uid: str | None, **_: Any) -> None:
        if uid:
            scheduler.enqueue(uid)

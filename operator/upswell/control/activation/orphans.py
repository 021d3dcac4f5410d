"""Deletes our EndpointSlice of a Service that is gone.

That is the garbage collector's job. But if its watch is down while a Service is deleted and made again under the same
name, it can miss the deletion. Proxies would then send some of the new Service's requests to a closed port.
"""

import logging

from upswell.control.service_selector import read_current
from upswell.kube.client import KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import ENDPOINT_SLICES, SERVICES

log = logging.getLogger(__name__)


async def delete_if_orphaned(client: KubeClient, service: Identity, slice_name: str) -> None:
    """Our watch may be behind, so the Service is read again."""
    if await read_current(client, SERVICES, service):
        return
    with ignoring(404):
        await client.delete(ENDPOINT_SLICES.path(service.namespace, slice_name))
        log.info("deleted the EndpointSlice %s in %s, as its Service is gone", slice_name, service.namespace)

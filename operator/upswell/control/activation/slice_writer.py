"""Writing one of a Service's EndpointSlices, and knowing what it holds before the watch shows that."""

import math
import time

from upswell.cache.services import Service, ServiceCache
from upswell.cache.slices import Slice, slice_name
from upswell.kube.client import APPLY_PATCH, ApiError, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import ENDPOINT_SLICES

_ECHO_SECONDS = 3.0
_RETRY_SECONDS = 3.0


class SliceWriter:
    """Keeps our slice for one of a Service's IP families."""

    def __init__(
        self,
        service: Identity,
        client: KubeClient,
        services: ServiceCache,
        activator_namespace: str,
        *,
        is_secondary: bool,
    ) -> None:
        self.name = slice_name(service.name, service.uid, is_secondary=is_secondary)
        self.refusal: ApiError | None = None
        self._key, self._path = service[:2], ENDPOINT_SLICES.path(service.namespace, self.name)
        self._client, self._services, self._activator_namespace = client, services, activator_namespace
        self._is_secondary = is_secondary
        self._written = services.our_slice(self._key, is_secondary=is_secondary)
        self._written_at, self._refused_at = time.monotonic(), -math.inf
        self.changed_at = self._written_at
        """When its ready endpoints or its ports last changed, as far as this owner knows."""

    @property
    def stored(self) -> Slice | None:
        """What we have just written, until the watch can be trusted to show it."""
        if time.monotonic() - self._written_at < _ECHO_SECONDS or not self._services.synced:
            return self._written
        return self._services.our_slice(self._key, is_secondary=self._is_secondary)

    async def write(self, wanted: Slice, service: Service) -> None:
        """Write it if it has changed. A refusal is kept in `refusal`, and tried again after a pause."""
        if wanted == (stored := self.stored):
            self.refusal = None
        elif time.monotonic() - self._refused_at > _RETRY_SECONDS:
            protocols = {port.name: port.app_protocol for port in service.ports}
            family = service.families[-1 if self._is_secondary else 0]
            body = wanted.to_json(service.identity.name, family, protocols, self._activator_namespace)
            try:
                params = {"fieldManager": "upswell", "force": "true"}
                await self._client.patch(self._path, body, content_type=APPLY_PATCH, params=params)
            except ApiError as error:
                self.refusal, self._refused_at = error, time.monotonic()
                return
            self._written, self._written_at = wanted, time.monotonic()
            if stored is None or (stored.endpoints, stored.ports) != (wanted.endpoints, wanted.ports):
                self.changed_at = self._written_at

    async def delete(self) -> None:
        with ignoring(404):
            await self._client.delete(self._path)
        self._written, self._written_at, self.refusal = None, time.monotonic(), None

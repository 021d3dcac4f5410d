"""A target's pod template, which is read again whenever the target has changed."""

import math
import time

from upswell.activation.templates import TemplateId
from upswell.cache.targets import Target
from upswell.kube.client import ApiError, Json, KubeError

_REFUSED_SECONDS = 10.0


class TargetTemplate:
    """One target's pod template, as last read. Only a Deployment's or a StatefulSet's can be read."""

    def __init__(self, target: Target) -> None:
        self.body: Json | None = None
        self.id: TemplateId | None = None
        self.is_readable = target.ref.kind in ("Deployment", "StatefulSet")
        self._target, self._retry_at = target, -math.inf

    async def refresh(self) -> TemplateId | None:
        """None if the present template cannot be had now. That raises nothing, since a route must not wait for it."""
        target = self._target
        if not (target.scale and target.version) or time.monotonic() < self._retry_at:
            return None
        version = "{:.8}.{}".format(*target.version)
        if self.id is None or self.id.version != version:
            try:
                body = (await target.read_whole())["spec"]["template"]
            except KubeError as error:
                is_refused = isinstance(error, ApiError) and error.status == 403
                self._retry_at = time.monotonic() + (_REFUSED_SECONDS if is_refused else 0)
                return None
            self.body, self.id = body, TemplateId.of(body, version)
        return self.id

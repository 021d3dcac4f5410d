"""The one writer of replicas. Controllers decide on a count, and hand it here as an intent."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from upswell.cache.autoscalers import Autoscaler, AutoscalerCache
from upswell.cache.scales import Scale
from upswell.cache.targets import Target
from upswell.control.recorder import Recorder
from upswell.kube.client import ApiError
from upswell.kube.errors import ignoring
from upswell.scaling.recommendation import Rule

log = logging.getLogger(__name__)

_CONFLICT_TRIES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Intent:
    """A count that a controller wants written, with what it was decided on."""

    target: Target
    based_on: Scale
    replicas: int
    autoscaler: Autoscaler | None
    """None if it is invalid or gone, when only a wake-up or the replacement of a small pod can be asked for."""
    rule: str
    why: str | None
    """None if the change has been reported already, as a first pod is when it is created."""
    first_pods: int = 0
    """Pods that the target's spec does not count yet. The report includes them."""
    still_wanted: Callable[[], bool] = lambda: True


class ReplicaWriter:
    """Applies intents, one at a time for each target, and records what came of them.

    A write is fenced by its target: `owns` must say that this replica holds its shard, its scale must be the one that
    the intent was based on, and the write carries the resource version that proved so.
    """

    def __init__(self, autoscalers: AutoscalerCache, recorder: Recorder, owns: Callable[[Target], bool]) -> None:
        self._autoscalers = autoscalers
        self._recorder = recorder
        self._owns = owns

    async def apply(self, intent: Intent) -> bool:
        """False if the intent has been overtaken. A throttled write is not waited out, since it would land stale."""
        autoscaler, why = intent.autoscaler, intent.why
        old, new = intent.based_on.replicas + intent.first_pods, intent.replicas + intent.first_pods
        try:
            is_written = await self._write(intent)
        except ApiError as error:
            if autoscaler and why and error.status != 429:
                self._recorder.scaling_failed(autoscaler, old, new, why, str(error))
            raise
        if is_written and why and autoscaler:
            self._recorder.scaled(autoscaler, old, new, intent.rule, why)
        elif is_written and why:
            log.info("%s in %s scaled %d -> %d: %s", intent.target.ref, intent.target.namespace, old, new, why)
        return is_written

    async def _write(self, intent: Intent) -> bool:
        target = intent.target
        async with target.lock:
            for _ in range(_CONFLICT_TRIES):
                body = await target.read()
                if body is None or not self._is_allowed(intent):
                    return False
                with ignoring(409):  # That is usually just the target's own controller, writing its status.
                    await target.write(body, intent.replicas)
                    return True
            return False

    def _is_allowed(self, intent: Intent) -> bool:
        if intent.target.scale != intent.based_on or not self._owns(intent.target) or not intent.still_wanted():
            return False
        # An edit that kopf has yet to deliver may forbid a scale-down. A wake-up does not wait to find out.
        grows = intent.replicas > intent.based_on.replicas
        if intent.autoscaler is None:
            return grows or intent.rule == Rule.REPLACING
        return grows or self._autoscalers.is_current(intent.autoscaler)

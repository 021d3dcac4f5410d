"""Passing the scalers' windows and Adaptive's history on with their shard."""

import logging
import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec

from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.control.autoscaler.collector import MetricCollector
from upswell.control.sharding.ownership import Ownership
from upswell.control.sharding.shards import MAX_HISTORY_BYTES
from upswell.scaling import history

log = logging.getLogger(__name__)

_LONGEST_GAP = 15.0
"""After longer without a sample, too much of a window would be a guess."""
_MAX_UNPACKED_BYTES = 64 * 2**20


class _History(msgspec.Struct, array_like=True):
    """What one autoscaler has learned."""

    uid: str
    generation: int
    target_uid: str
    metrics: list[tuple[str, Any]]
    clock: float
    """The time on the clock that `metrics` go by, when this was packed."""
    gap: float = 0
    """For how long it had gone unused by then."""


class Histories:
    """Packs the history of a shard that is released, and keeps that of a claimed one until its collectors start."""

    def __init__(
        self, caches: Caches, ownership: Ownership, collector_of: Callable[[str], MetricCollector | None]
    ) -> None:
        self._caches, self._ownership, self._collector_of = caches, ownership, collector_of
        self._inherited: dict[str, tuple[_History, float]] = {}
        """Each with when it was packed, on our clock."""

    def pack(self, shards: Collection[int]) -> dict[int, bytes]:
        by_shard = defaultdict[int, list[bytes]](list)
        for autoscaler in self._caches.autoscalers:
            if (shard := self._ownership.shard_of(autoscaler)) in shards:
                by_shard[shard] += map(msgspec.msgpack.encode, self._history_of(autoscaler))
        return {shard: _compress(entries) for shard, entries in by_shard.items() if entries}

    def unpack(self, packed: bytes, *, age: float) -> None:
        try:
            text = zlib.decompressobj().decompress(packed, _MAX_UNPACKED_BYTES)
            version, entries = msgspec.msgpack.decode(text, type=tuple[int, msgspec.Raw])
            found = msgspec.msgpack.decode(entries, type=list[_History]) if version == history.FORMAT else []
        except (zlib.error, msgspec.DecodeError) as error:
            log.warning("cannot read the history that came with a shard, so its autoscalers warm up: %s", error)
            return
        self._inherited |= {entry.uid: (entry, time.monotonic() - age) for entry in found}

    def restore(self, autoscaler: Autoscaler, collector: MetricCollector) -> None:
        if (inherited := self._inherited.pop(autoscaler.identity.uid, None)) is None or _is_stale(*inherited):
            return
        (entry, packed_at), scalers = inherited, collector.scalers.scalers
        if (entry.generation, entry.target_uid) != (autoscaler.generation, collector.target_uid):
            return
        for (key, scaler), (metric, saved) in zip(scalers.items(), entry.metrics, strict=False):
            try:
                if metric == str(key.metric):
                    history.restore(scaler, saved, clock_ahead_by=math.floor(packed_at - entry.clock))
            except history.HistoryError as error:
                log.debug("%s warms up, since its history cannot be used: %s", autoscaler, error)

    def prune(self) -> None:
        self._inherited = {uid: inherited for uid, inherited in self._inherited.items() if not _is_stale(*inherited)}

    def _history_of(self, autoscaler: Autoscaler) -> Iterator[_History]:
        (namespace, name, uid), now = autoscaler.identity, time.monotonic()
        revision_set = self._caches.revision_sets.set_of(namespace, name)
        if revision_set and "move" in revision_set.status:
            return  # Only this replica knows for which share of the traffic its windows stand.
        if collector := self._collector_of(uid):
            metrics = [(str(key.metric), history.save(scaler)) for key, scaler in collector.scalers.scalers.items()]
            yield _History(uid, autoscaler.generation, collector.target_uid, metrics, now)
        elif inherited := self._inherited.pop(uid, None):
            entry, waited = inherited[0], now - inherited[1]
            yield msgspec.structs.replace(entry, clock=entry.clock + waited, gap=entry.gap + waited)


def _is_stale(entry: _History, packed_at: float) -> bool:
    return entry.gap + time.monotonic() - packed_at > _LONGEST_GAP


def _compress(entries: list[bytes]) -> bytes:
    """The largest are left out until the rest fit in a Lease."""
    kept = sorted(entries, key=len)
    while True:
        packed = zlib.compress(msgspec.msgpack.encode((history.FORMAT, [msgspec.Raw(it) for it in kept])))
        if len(packed) <= MAX_HISTORY_BYTES:
            break
        kept = kept[: int(len(kept) * max(0.5, 0.95 * MAX_HISTORY_BYTES / len(packed)))]
    if len(kept) < len(entries):
        message = (
            "%d of a shard's %d autoscalers will warm up, as their history is too large to go with it; raise shards"
        )
        log.warning(message, len(entries) - len(kept), len(entries))
    return packed

"""The Leases of one installation, as a watch shows them, and the writes that change them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from upswell.api.autoscaler import GROUP
from upswell.api.clock import parse_timestamp
from upswell.kube.client import Json, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity, Informer
from upswell.kube.resources import LEASES
from upswell.runtime.changes import Changes

INSTALLATION = f"{GROUP}/installation"
"""The label on all of them."""
_CALL_TIMEOUT = 3.0


@dataclass(frozen=True, slots=True)
class Lease:
    """One version of a Lease."""

    body: Json
    written_at: float
    """By the API server's clock, in whole seconds."""
    seen_at: float = field(default_factory=time.monotonic)
    """When this process first saw it. The times in a Lease are from other clocks, and are never compared with ours."""
    is_deleted: bool = False
    """Deleting a Lease does not end its holder's term, so it is remembered."""

    @classmethod
    def of(cls, body: Json) -> "Lease":
        """The managed fields are half of a Lease's memory, and the API server keeps them if a write has none."""
        metadata = dict(body["metadata"])
        times = [parse_timestamp(it["time"]) for it in metadata.pop("managedFields", ()) if "time" in it]
        return cls(body | {"metadata": metadata}, max(times, default=0))

    @property
    def holder(self) -> str:
        return str(self.body.get("spec", {}).get("holderIdentity") or "")

    @property
    def annotations(self) -> dict[str, str]:
        return self.body["metadata"].get("annotations") or {}

    @property
    def version(self) -> int:
        """Of two Leases, the one that was written later has the higher."""
        return int(self.body["metadata"]["resourceVersion"])

    def deleted(self) -> "Lease":
        return self if self.is_deleted else replace(self, seen_at=time.monotonic(), is_deleted=True)


class Leases:
    """Watches and writes the Leases whose names begin with `name`. Nothing else may keep `client` busy."""

    def __init__(self, client: KubeClient, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.last_written = 0
        """The version of our latest write."""
        self._client = client
        self._label = name[:63].rstrip(".-")
        self._seen: dict[str, Lease] = {}
        self.changes = Changes()
        self.watch = Informer(client, LEASES, namespace=namespace, params={"labelSelector": self.selector})
        self.watch.subscribe(self._changed, self._deleted)

    @property
    def selector(self) -> str:
        return f"{INSTALLATION}={self._label}"

    def get(self, name: str) -> Lease | None:
        """One watch shows them all, so whoever sees a write has seen every earlier one too."""
        return self._seen.get(name)

    async def read(self, name: str, known: Lease | None = None) -> Lease | None:
        """Ask the API server. It returns `known` if that is still the latest."""
        with ignoring(404):
            lease = Lease.of(
                await self._client.get(LEASES.path(self.namespace, name), timeout=_CALL_TIMEOUT, retry=False)
            )
            return known if known and known.version == lease.version else lease
        return known.deleted() if known else None

    async def list(self, names: Collection[str]) -> Sequence[Lease]:
        path, params = LEASES.path(self.namespace), {"labelSelector": self.selector}
        found = await self._client.get(path, params, timeout=_CALL_TIMEOUT, retry=False)
        return [Lease.of(body) for body in found["items"] if body["metadata"]["name"] in names]

    async def write(
        self,
        name: str,
        base: Lease | None,
        holder: str,
        annotations: Mapping[str, str | None] | None = None,
        *,
        seconds: int | None = None,
    ) -> Lease:
        """It gives 409 unless `base` is still the latest. An annotation of None is removed."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {**(base.body.get("spec", {}) if base else {}), "renewTime": now, "leaseDurationSeconds": seconds}
        if holder and holder != (base and base.holder):
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        exists = base is not None and not base.is_deleted
        metadata: Json = dict(base.body["metadata"]) if base and exists else {"name": name}
        merged = {**(base.annotations if base else {}), **(annotations or {})}
        metadata["annotations"] = {key: text for key, text in merged.items() if text is not None}
        metadata["labels"] = metadata.get("labels", {}) | {INSTALLATION: self._label}
        body = {"metadata": metadata, "spec": spec | {"holderIdentity": holder}}
        method, path = ("PUT", LEASES.path(self.namespace, name)) if exists else ("POST", LEASES.path(self.namespace))
        lease = Lease.of(await self._client.request(method, path, body=body, timeout=_CALL_TIMEOUT, retry=False))
        self.last_written = lease.version
        return lease

    def _changed(self, body: Json) -> None:
        known, lease = self._seen.get(name := body["metadata"]["name"]), Lease.of(body)
        if known is None or known.is_deleted or known.version != lease.version:
            self._seen[name] = lease
            self.changes.notify()

    def _deleted(self, identity: Identity) -> None:
        if known := self._seen.get(identity.name):
            self._seen[identity.name] = known.deleted()
            self.changes.notify()

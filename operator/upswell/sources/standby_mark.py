"""The annotation on a pod that is on standby, which has all that anyone needs to bring the pod back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from upswell.api.activation import HOOK_PATH_PATTERN
from upswell.api.autoscaler import GROUP
from upswell.kube.client import Json
from upswell.placement.resources import is_sidecar, read_allocatable

ANNOTATION = f"{GROUP}/standby"
_GROUPS = ("containers", "initContainers")

_Millicores = Annotated[int, Meta(ge=1, le=10**9)]


class Size(Struct, frozen=True, omit_defaults=True):
    """A container's CPU, in thousandths of a core. The limit is given only where it changes with the request."""

    request: _Millicores
    limit: _Millicores | None = None

    def to_json(self) -> Json:
        limits = {"limits": {"cpu": f"{self.limit}m"}} if self.limit else {}
        return {"requests": {"cpu": f"{self.request}m"}, **limits}


class Call(Struct, frozen=True, omit_defaults=True):
    """A hook, with its port resolved."""

    port: Annotated[int, Meta(ge=1, le=65535)]
    path: Annotated[str, Meta(pattern=rf"\A{HOOK_PATH_PATTERN}\Z")]
    timeout: Annotated[float, Meta(gt=0, le=24 * 3600)]
    body: str | None = None


class Mark(Struct, frozen=True, omit_defaults=True):
    """It is written before anything is done to the pod, and removed once all of that has been undone."""

    uid: str
    """The pod's own, so that a copy of the annotation in a template or a manifest means nothing."""
    settings: str
    """A digest of those that it was put on standby with."""
    cpu: dict[str, Size] = {}
    """What the template and admission had given each container that is shrunk."""
    resume: Call | None = None
    suspending: bool = False
    """Nobody has seen the suspend hook end, so it could yet take effect after a resume."""
    target: str = ""
    """The name of the workload, whose replica of the operator restores the pod if no autoscaler takes it up."""

    @classmethod
    def of(cls, metadata: Json) -> Self | None:
        if (text := (metadata.get("annotations") or {}).get(ANNOTATION)) is None:
            return None
        try:
            mark = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            return None
        return mark if mark.uid == metadata["uid"] else None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()

    def after_suspending(self) -> Self:
        return msgspec.structs.replace(self, suspending=False)

    def after_resuming(self) -> Self:
        return msgspec.structs.replace(self, resume=None, suspending=False)

    def missing(self, spec: Json) -> dict[str, Size]:
        """The true size of each container that asks for less. One that someone has made larger is left alone."""
        present = {it["name"]: cpu_request(it.get("resources")) for it in running_containers(spec)}
        return {name: size for name, size in self.cpu.items() if present.get(name, size.request) < size.request}

    def at_full_size(self, spec: Json) -> Json:
        """The spec with the requests that it has when it is not on standby."""
        missing = self.missing(spec)

        def grown(container: Json) -> Json:
            if (size := missing.get(container["name"])) is None:
                return container
            requests = container.get("resources", {}).get("requests", {}) | size.to_json()["requests"]
            return container | {"resources": {"requests": requests}}

        return spec | {group: list(map(grown, spec.get(group) or ())) for group in _GROUPS}


@dataclass(frozen=True, slots=True)
class PodStandby:
    """A marked pod's mark, and how far its latest resize has come."""

    mark: Mark
    requested: int
    """What its containers ask for now, in thousandths of a core."""
    asks_for_less: bool
    is_applied: bool
    """The kubelet has given its containers what the spec asks for."""
    obstacle: str | None
    """Why the kubelet does not carry out the resize."""

    @property
    def is_full_size(self) -> bool:
        return self.is_applied and not self.asks_for_less

    @classmethod
    def of(cls, body: Json) -> Self | None:
        if (mark := Mark.of(body["metadata"])) is None:
            return None
        spec, status, generation = body["spec"], body.get("status") or {}, body["metadata"].get("generation", 0)
        wanted = {it["name"]: cpu_request(it.get("resources")) for it in running_containers(spec)}
        statuses = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
        granted = (it for it in statuses if it["name"] in mark.cpu and it.get("resources"))
        # Before Kubernetes 1.34 a status does not say which generation it describes.
        is_current = not mark.cpu or status.get("observedGeneration", generation) >= generation
        conditions = {it["type"]: it for it in status.get("conditions") or ()}
        pending = conditions.get("PodResizePending") if is_current else None
        is_resizing = bool(mark.cpu) and (pending is not None or "PodResizeInProgress" in conditions)
        is_granted = all(_is_about(cpu_request(it["resources"]), wanted.get(it["name"], 0)) for it in granted)
        obstacle = pending and ": ".join(filter(None, (pending.get("reason"), pending.get("message"))))[:500]
        is_applied = is_current and is_granted and not is_resizing
        return cls(mark, sum(wanted.values()), bool(mark.missing(spec)), is_applied, obstacle or None)


def running_containers(spec: Json) -> Iterator[Json]:
    """Those that run for as long as the pod does."""
    yield from spec.get("containers") or ()
    yield from filter(is_sidecar, spec.get("initContainers") or ())


def cpu_request(resources: Json | None) -> int:
    return read_allocatable((resources or {}).get("requests")).get("cpu", 0)


def resize_patch(spec: Json, sizes: Mapping[str, Size]) -> Json:
    """The spec of a strategic merge patch for a pod's resize subresource."""
    changed = {group: [it["name"] for it in spec.get(group) or () if it["name"] in sizes] for group in _GROUPS}
    return {
        group: [{"name": name, "resources": sizes[name].to_json()} for name in names]
        for group, names in changed.items()
        if names
    }


def _is_about(granted: int, wanted: int) -> bool:
    """The kernel's least weight is that of 2m, and some kubelets report it for a request of 1m."""
    return granted == wanted or max(granted, wanted) <= 2

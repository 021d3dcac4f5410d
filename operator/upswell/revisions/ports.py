"""The ports of each revision's pods. A targetPort that changes with the template would be wrong for the older ones."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from upswell.api.autoscaler import GROUP
from upswell.api.revision_set import SetPort

ANNOTATION = f"{GROUP}/ports"
"""On a revision's PodAutoscaler: `ports` as last `asked` for, and as they are `kept` for this revision."""


def annotation(ports: Sequence[SetPort], before: str, template: Mapping[str, Any] | None, *, is_latest: bool) -> str:
    """An edit of a port's target applies only to the latest revision. `template` is this revision's own."""
    asked, (was_asked, _) = tuple(ports), _read(before)
    own = asked if is_latest and asked != was_asked else ports_of_revision(asked, before)
    kept = [
        port.model_copy(update={"target_port": port.target_in(template, is_first=not index)})
        for index, port in enumerate(own)
    ]
    return json.dumps({"asked": _dumped(asked), "kept": _dumped(kept)}, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def ports_of_revision(ports: tuple[SetPort, ...], text: str) -> tuple[SetPort, ...]:
    """The spec's ports, with the targets that the revision's annotation has for those of the same name or number."""
    kept = kept_ports(text)
    targets = {it.name: it.target_port for it in kept} | {it.port: it.target_port for it in kept}
    return tuple(
        port.model_copy(update={"target_port": targets.get(port.name) or targets.get(port.port) or port.target_port})
        for port in ports
    )


def kept_ports(text: str) -> tuple[SetPort, ...]:
    return _read(text)[1]


def _dumped(ports: Sequence[SetPort]) -> list[dict[str, Any]]:
    return [port.model_dump(by_alias=True, exclude_defaults=True) for port in ports]


def _read(text: str) -> tuple[tuple[SetPort, ...], tuple[SetPort, ...]]:
    try:
        stored = json.loads(text)
        asked, kept = (tuple(map(SetPort.model_validate, stored[field])) for field in ("asked", "kept"))
    except (ValueError, TypeError, KeyError, RecursionError):  # It is absent, or someone has edited it.
        return (), ()
    return asked, kept

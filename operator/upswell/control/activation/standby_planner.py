"""Planning a target's next standby from its pod, and from what went wrong in the earlier ones."""

import enum
import math
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from upswell.activation import standby_plan
from upswell.api.activation import Hook, Standby
from upswell.cache.services import PortProtocol, Service, ServicePort
from upswell.control.standby_pod import own_address, port_number, time_probe
from upswell.http.address import Origin, Url
from upswell.http.client import HttpClient
from upswell.http.fetcher import FetchError
from upswell.kube.client import Json
from upswell.runtime.conditions import INVALID_STANDBY, Condition
from upswell.sources.engine_page import find_engines, serving_engine
from upswell.sources.pods import is_serving
from upswell.sources.standby_mark import Call, Mark, Size, running_containers

_RETRY_SECONDS = 600.0
_TIMINGS = 3
_GROWTH = 4
_ABLE = Condition(True, "Armed", "the last pod goes on standby once the target is idle")


class Part(enum.Enum):
    """The two things that standby does. Either goes on without the other."""

    HOOKS = enum.auto()
    RESIZE = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What is to be done with one pod."""

    mark: Mark
    small: dict[str, Size]
    suspend: Call | None = None
    advice: str = ""
    """For when the pod does not know the suspend hook."""


def digest(settings: Standby) -> str:
    """A pod must leave standby for an edit of these to apply."""
    return f"{zlib.crc32(settings.model_dump_json(exclude={'after'}).encode()):08x}"


def hooks_refusal(settings: Standby, service: Service, hook_ports: Iterable[ServicePort]) -> Condition | None:
    """Why a request could get to a suspended pod, or a client to a hook."""
    name = service.identity.name
    if settings.has_hooks and service.selector and not service.selector_is_ours:
        message = f"standby's hooks need every request to pass an activator; take the selector off the Service {name}"
        return Condition(False, INVALID_STANDBY, message)
    if any(port.protocol is PortProtocol.TCP for port in hook_ports):
        message = "standby's hooks are on a port that is relayed as TCP, where clients could call them; use another"
        return Condition(False, INVALID_STANDBY, message)
    return None


class StandbyPlanner:
    """Plans each standby of one target. A part that has failed is left out for a while, or until something changes."""

    def __init__(self) -> None:
        self._subject: object = None
        self._faults: dict[Part, tuple[Condition, float]] = {}
        self._least_cpu = 0
        """Raised whenever the pod has turned out too small to pass its probes."""

    @property
    def condition(self) -> Condition:
        return next((self._faults[part][0] for part in Part if part in self._faults), _ABLE)

    def follow(self, settings: Standby | None, template: Json | None) -> None:
        """Other settings or another template may work where these did not."""
        if (subject := (settings, settings and template)) != self._subject:
            self._subject, self._faults, self._least_cpu = subject, {}, 0
            # A template that requests no CPU may yet get some from a LimitRange, so only its pod can tell.
            if settings and template and (own := standby_plan.requested_cpu(template["spec"])):
                self._refuses(settings, own)

    def has_work(self, settings: Standby) -> bool:
        return self._may_try(Part.RESIZE) or (settings.has_hooks and self._may_try(Part.HOOKS))

    def failed(self, part: Part, condition: Condition) -> None:
        self._faults[part] = condition, time.monotonic() + _RETRY_SECONDS

    def succeeded(self, part: Part) -> None:
        self._faults.pop(part, None)

    def was_too_small(self, plan: Plan) -> None:
        self._least_cpu = _GROWTH * max(self._least_cpu, sum(size.request for size in plan.small.values()))

    async def plan(self, pod: Json, settings: Standby, service: Service, target: str = "") -> Plan | None:
        """None if there is nothing that can be done."""
        if not is_serving(pod) or self._refuses(settings, standby_plan.requested_cpu(pod["spec"])):
            return None
        hooks = await self._hooks(pod, settings, service) if settings.has_hooks and self._may_try(Part.HOOKS) else None
        sizes = await self._sizes(pod, settings) if self._may_try(Part.RESIZE) else {}
        suspend, resume, advice = hooks or (None, None, "")
        full, small = ({name: pair[index] for name, pair in sizes.items()} for index in (0, 1))
        mark = Mark(pod["metadata"]["uid"], digest(settings), full, resume, suspending=hooks is not None, target=target)
        return Plan(mark=mark, small=small, suspend=suspend, advice=advice) if hooks or sizes else None

    def _refuses(self, settings: Standby, own_cpu: int) -> bool:
        refusal = standby_plan.cpu_refusal(settings, own_cpu)
        for part in Part:
            if refusal:
                self.failed(part, Condition(False, INVALID_STANDBY, refusal))
            elif part in self._faults and self._faults[part][0].reason == INVALID_STANDBY:
                del self._faults[part]
        return refusal is not None

    def _may_try(self, part: Part) -> bool:
        return time.monotonic() >= self._faults.get(part, (None, -math.inf))[1]

    async def _sizes(self, pod: Json, settings: Standby) -> dict[str, tuple[Size, Size]]:
        if not standby_plan.requested_cpu(pod["spec"]):
            return {}
        floors: dict[str, int] = {}
        for container in running_containers(pod["spec"]) if standby_plan.limits_follow(pod) else ():
            for probe in standby_plan.probes(container):
                # The quickest shows what the probe itself costs, and the others what else was going on.
                timings = [share for _ in range(_TIMINGS) if (share := await time_probe(pod, probe)) is not None]
                needed = standby_plan.cpu_for_probe(min(timings, default=None))
                floors[container["name"]] = max(needed, floors.get(container["name"], 0))
        sizes = standby_plan.shrink(pod, max(settings.cpu, self._least_cpu), floors)
        if cause := standby_plan.why_no_gain(pod["spec"], sizes):
            self.failed(Part.RESIZE, Condition(False, "NothingToShrink", f"the pod keeps its size, because {cause}"))
            return {}
        return sizes

    async def _hooks(self, pod: Json, settings: Standby, service: Service) -> tuple[Call, Call, str] | None:
        try:
            if settings.suspend and settings.resume:
                suspend, resume, advice = settings.suspend, settings.resume, ""
            else:
                suspend, resume, advice = await _engines_hooks(pod, _port(pod, None, service))
            calls = (
                Call(_port(pod, hook.port, service), hook.path, settings.hook_timeout, hook.body)
                for hook in (suspend, resume)
            )
            return next(calls), next(calls), advice
        except _NoHooksError as error:
            self.failed(Part.HOOKS, Condition(False, "HooksUnusable", f"the pod is not suspended: {error}"))
            return None


class _NoHooksError(Exception):
    """The hooks cannot be used on this pod. The text says why."""


def _port(pod: Json, given: int | str | None, service: Service) -> int:
    if own_address(pod) is None:
        raise _NoHooksError("it is on its node's network, where a hook could reach any other program")
    port = given or service.ports[0].target
    if (number := port_number(pod, port)) is None:
        raise _NoHooksError(f"it has no port named {port}")
    return number


async def _engines_hooks(pod: Json, port: int) -> tuple[Hook, Hook, str]:
    client = HttpClient(most_idle=0)
    try:
        page = await client.get(Url(Origin(pod["status"]["podIP"], port, allow_local=True), "/metrics"))
    except FetchError as error:
        if error.reason != "status":
            raise _NoHooksError(f"cannot read /metrics on port {port}, to tell its engine: {error}") from None
        page = b""
    engine = serving_engine(find_engines(page))
    if (refusal := standby_plan.engine_refusal(engine, pod["spec"])) or not (engine and engine.sleep_mode):
        raise _NoHooksError(refusal)
    mode = engine.sleep_mode
    return mode.suspend, mode.resume, f"; {engine.name} needs {mode.needs}"

"""Carrying out one pod's standby. `upswell.activation.standby` decides each step, and this file makes the calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from upswell.activation import standby, standby_plan
from upswell.activation.standby import Action, Outcome, Phase
from upswell.api.activation import Standby
from upswell.cache.scales import HEED_COST, Scale
from upswell.cache.targets import Target
from upswell.control.activation.router import Router
from upswell.control.activation.standby_planner import Part, Plan, StandbyPlanner
from upswell.control.activation.wake_up import WakeContext
from upswell.control.replicas import Intent
from upswell.control.standby_pod import StandbyPod, own_address, time_probe
from upswell.kube.client import ApiError, FencedError, Json, KubeError
from upswell.kube.informer import Identity
from upswell.runtime.conditions import Condition
from upswell.runtime.retry import RepeatFilter
from upswell.scaling.recommendation import Rule
from upswell.sources.pod_lifecycle import DELETION_COST, OUR_COST
from upswell.sources.pods import Pod
from upswell.sources.standby_mark import Mark, PodStandby, running_containers

log = logging.getLogger(__name__)

_REFUSALS = (400, 403, 404, 405, 422)
_LOWEST_COST = str(-(2**31) + 1)
_PAUSE_SECONDS = 0.1
_REFUSED_PAUSE_SECONDS = 5.0


class StandbyRun:
    """One standby of one pod, from its plan until the pod is whole again or gone.

    Each action is a task of its own, so that a resume never waits for the API server. Without `settings`, it takes up a
    pod that is marked already. `on_change` is called when an action has ended.
    """

    def __init__(
        self,
        context: WakeContext,
        router: Router,
        target: Target,
        planner: StandbyPlanner,
        pod: Pod,
        *,
        settings: Standby | None,
        on_change: Callable[[], None],
    ) -> None:
        self.uid, self.name, self.settings = pod.uid, pod.name, settings
        self.state, self.outcomes = standby.State(since=time.monotonic()), dict[Action, Outcome]()
        self.plan: Plan | None = None
        if pod.standby:
            self.state, self.outcomes = standby.recover(pod.standby, time.monotonic())
            self.plan = Plan(mark=pod.standby.mark, small={})
        self._context, self._router, self._target, self._planner = context, router, target, planner
        self._pod = StandbyPod(context.client, Identity(target.namespace, pod.name, pod.uid))
        self._on_change = on_change
        self.has_reached_standby = pod.standby is not None
        self._growth_refusal = self._breakage = ""
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_held(self) -> bool:
        return standby.is_held(self.state, self.outcomes)

    @property
    def needs_extra_pod(self) -> bool:
        return standby.needs_extra_pod(self.state, self.outcomes)

    @property
    def is_over_quota(self) -> bool:
        return "exceeded quota" in self._growth_refusal

    @property
    def obstacle(self) -> str:
        """Why the pod does not get the size that it is to have."""
        pod = self._cached()
        pending = pod.standby.obstacle if pod and pod.standby else None
        return self._growth_refusal or pending or f"the kubelet did not act within {standby.RESIZE_SECONDS:.0f} s"

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def advance(self, *, is_wanted: bool) -> None:
        before, observed = self.state.phase, self._observe(is_wanted=is_wanted)
        self.state, actions = standby.step(self.state, observed, time.monotonic())
        if self.state.phase is not before:
            self._record(before, observed)
        for action in actions:
            self.outcomes[action] = Outcome.RUNNING
            self._tasks.append(asyncio.create_task(self._carry_out(action)))

    def _cached(self) -> Pod | None:
        pod = self._context.caches.pods.named(self._target.namespace, self.name)
        return pod if pod and pod.uid == self.uid and not (pod.lifecycle.leaving or pod.lifecycle.finished) else None

    def _observe(self, *, is_wanted: bool) -> standby.Observed:
        pod, route, phase = self._cached(), self._router.route, self.state.phase
        load = route.load() if route and phase is Phase.HOLDING and not route.serving_pods else None
        replicas = self._target.scale.replicas if self._target.scale else 0
        others = sum(it.uid != self.uid for it in self._target.workload(self._context.caches.pods).ready)
        return standby.Observed(
            exists=pod is not None,
            standby=pod.standby if pod else None,
            is_wanted=is_wanted,
            is_ready=pod is not None and pod.ready_since is not None,
            outcomes=self.outcomes,
            is_drained=bool(load and load.current and not (load.held or load.in_flight or any(load.per_pod.values()))),
            is_over_quota=self.is_over_quota,
            has_autoscaler=self._router.config.autoscaler is not None,
            has_replacement=others >= replicas - 1 > 0,
            are_all_ready=others >= replicas,
            heeds_cost=self._target.ref.identity[:2] in HEED_COST,
        )

    def _record(self, before: Phase, observed: standby.Observed) -> None:
        phase, plan = self.state.phase, self.plan
        if plan and phase is Phase.RESTORING and before in (Phase.SHRINKING, Phase.STANDBY):
            if not observed.is_ready or self.outcomes.get(Action.TIME_PROBES) is Outcome.FAILED:
                self._planner.was_too_small(plan)
                if self.is_held and not observed.is_ready:
                    self._fail(Part.HOOKS, "HookFailed", "the pod lost its readiness while it was suspended")
            elif observed.is_wanted and before is Phase.SHRINKING and self.outcomes.get(Action.SHRINK) is Outcome.DONE:
                self._fail(Part.RESIZE, "ResizeRefused", f"the pod keeps its size: {self.obstacle}")
        if phase is Phase.STANDBY:
            self.has_reached_standby = True
            if observed.standby and observed.standby.asks_for_less:
                self._planner.succeeded(Part.RESIZE)
            self._tell("standby", f"pod {self.name} is on standby: {self.describe()}")
        elif phase is Phase.REPLACING:
            self._warn(
                "GrowthBlocked", f"pod {self.name} cannot grow back, and needs another in its place: {self.obstacle}"
            )
        elif phase is Phase.RETIRING and before is not Phase.REPLACING:
            cause = self._breakage or "the last owner stopped while it was being suspended"
            self._warn("PodReplaced", f"pod {self.name} is being replaced, and requests are held meanwhile: {cause}")
        elif phase is Phase.DONE and observed.exists and self.has_reached_standby:
            self._tell("restored", f"pod {self.name} is back from standby")

    def describe(self) -> str:
        pod, parts = self._cached(), ["it is suspended"] if self.is_held else []
        if pod and pod.standby and pod.standby.asks_for_less:
            parts.append(f"it requests {pod.standby.requested}m of CPU")
        return ", and ".join(parts)

    def _tell(self, event: str, message: str) -> None:
        if autoscaler := self._router.config.autoscaler:
            self._context.recorder.log(autoscaler, logging.INFO, message, {"event": event, "pod": self.name})
        else:
            log.info("%s in %s: %s", self._target.ref, self._target.namespace, message)

    def _warn(self, reason: str, message: str) -> None:
        if autoscaler := self._router.config.autoscaler:
            self._context.recorder.warn(autoscaler, reason, message)
        else:
            log.warning("%s in %s: %s", self._target.ref, self._target.namespace, message)

    def _fail(self, part: Part, reason: str, message: str) -> None:
        self._planner.failed(part, Condition(False, reason, message))
        self._warn(reason, message)

    async def _carry_out(self, action: Action) -> None:
        failures, outcome = RepeatFilter(), None
        while outcome is None:
            try:
                if (outcome := await self._do(action)) is None:
                    await asyncio.sleep(_PAUSE_SECONDS)
            except FencedError:
                await asyncio.sleep(_PAUSE_SECONDS)  # The Lease may yet be renewed.
            except Exception as error:
                if not (isinstance(error, ApiError) and error.status == 409):  # The kubelet has written its status.
                    await failures.back_off(f"the standby of pod {self._target.namespace}/{self.name}", error)
        self.outcomes[action] = outcome
        self._on_change()

    async def _do(self, action: Action) -> Outcome | None:
        """None if it is to be tried again."""
        route, plan = self._router.route, self.plan
        if action is Action.DRAIN:
            return Outcome.DONE if route is None or await route.retire(self.uid) else None
        if action is Action.DELETE:
            await self._pod.delete(at_once=self.is_held)
            return Outcome.DONE
        if plan and action in (Action.SUSPEND, Action.RESUME):
            return await self._call_hook(action, plan)
        if (body := await self._pod.read()) is None:
            return Outcome.REFUSED
        if plan is None:
            if self.settings and route:
                self.plan = await self._planner.plan(
                    body, self.settings, route.service, self._router.config.target.name
                )
            return Outcome.DONE if self.plan else Outcome.REFUSED
        return await self._change(action, body, plan)

    async def _change(self, action: Action, body: Json, plan: Plan) -> Outcome | None:
        found = PodStandby.of(body)
        match action:
            case Action.MARK:
                return await self._mark(body, plan.mark)
            case Action.MARK_SUSPENDED if found:
                await self._pod.write_mark(body, found.mark.after_suspending())
            case Action.MARK_RESUMED if found:
                await self._pod.write_mark(body, found.mark.after_resuming())
            case Action.SHRINK if self.state.phase is Phase.SHRINKING:
                return await self._shrink(body, plan)
            case Action.TIME_PROBES if plan.small and standby_plan.limits_follow(body):
                probes = (probe for it in running_containers(body["spec"]) for probe in standby_plan.probes(it))
                shares = [await time_probe(body, probe) or 0 for probe in probes]
                return Outcome.FAILED if max(shares, default=0) > standby_plan.SLOW_PROBE else Outcome.DONE
            case Action.GROW:
                return await self._grow(body, plan.mark)
            case Action.UNMARK if found:
                if Action.GROW in self.outcomes and not found.is_full_size:  # Our watch has yet to show the shrink.
                    await asyncio.sleep(1)
                    return None
                await self._pod.write_mark(body, None)
            case Action.SCALE_UP if (scale := await self._target.refresh()) and scale.replicas == 1:
                is_written = await self._scale(scale, 2, f"pod {self.name} cannot grow back from standby")
                return Outcome.DONE if is_written else None
            case Action.SCALE_DOWN:
                await self._scale_down(body)
        return Outcome.DONE

    async def _mark(self, body: Json, mark: Mark) -> Outcome:
        try:
            await self._pod.write_mark(body, mark)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            parts = [Part.RESIZE] * bool(mark.cpu) + [Part.HOOKS] * bool(mark.resume)
            for part in parts if error.status != 404 else ():
                self._fail(part, "ResizeRefused", f"the pod cannot be marked for standby: {error}")
            return Outcome.REFUSED
        return Outcome.DONE

    async def _shrink(self, body: Json, plan: Plan) -> Outcome:
        try:
            await self._pod.resize(body, plan.small)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            if error.status in (404, 405) and await self._pod.read():
                message = (
                    "the pod keeps its size: this cluster cannot resize a pod in place, which needs Kubernetes 1.33"
                )
                self._fail(Part.RESIZE, "ResizeUnsupported", message)
            else:
                self._fail(Part.RESIZE, "ResizeRefused", f"the pod keeps its size: {error}")
            return Outcome.REFUSED
        return Outcome.DONE

    async def _grow(self, body: Json, mark: Mark) -> Outcome | None:
        """A refusal shows as the outcome, but the call is repeated, since a quota may have room again."""
        try:
            await self._pod.resize(body, mark.missing(body["spec"]))
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            was_known = self.is_over_quota
            self._growth_refusal, self.outcomes[Action.GROW] = str(error), Outcome.REFUSED
            if self.is_over_quota and not was_known:
                self._warn("GrowthBlocked", f"pod {self.name} cannot grow back, and serves at its small size: {error}")
            await asyncio.sleep(_REFUSED_PAUSE_SECONDS)
            return None
        self._growth_refusal = ""
        return Outcome.DONE

    async def _call_hook(self, action: Action, plan: Plan) -> Outcome:
        hook, pod = plan.suspend if action is Action.SUSPEND else plan.mark.resume, self._cached()
        assert hook is not None
        if pod and self._context.caches.pod_watch.synced:
            address = None if pod.template.host_network else pod.address
        else:  # The address may have passed to another pod.
            address = own_address(body) if (body := await self._pod.read()) else None
        outcome, cause = await self._pod.call(address, hook)
        if outcome is Outcome.DONE:
            if action is Action.SUSPEND:
                self._planner.succeeded(Part.HOOKS)
        elif self._cached():
            advice = plan.advice if action is Action.SUSPEND else ""
            self._breakage = f"the {action.name.lower()} hook {hook.path} failed: {cause}{advice}"
            self._fail(Part.HOOKS, "HookFailed", self._breakage)
        return outcome

    async def _scale_down(self, body: Json) -> None:
        """If this fails the pod is deleted instead, and the autoscaler then lowers the count in its own time."""
        await self._pod.annotate(body, {DELETION_COST: _LOWEST_COST, OUR_COST: _LOWEST_COST})
        if (scale := await self._target.refresh()) and scale.replicas > 1 and self._cached():
            with contextlib.suppress(KubeError):
                await self._scale(scale, scale.replicas - 1, f"a pod of full size is ready in place of {self.name}")

    async def _scale(self, scale: Scale, replicas: int, why: str) -> bool:
        intent = Intent(
            target=self._target,
            based_on=scale,
            replicas=replicas,
            autoscaler=self._router.config.autoscaler,
            rule=Rule.REPLACING.value,
            why=why,
            still_wanted=lambda: self._cached() is not None,
        )
        return await self._context.writer.apply(intent)

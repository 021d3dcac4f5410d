"""One Service with activation: observe, let `upswell.activation.lifecycle` decide, and act."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace

from upswell.activation import lifecycle, standby
from upswell.activation.idleness import PodActivity, idle_for_a_pool
from upswell.activation.lifecycle import Action, Mode, Observed, Phase
from upswell.activation.scrapes import scrape_paths
from upswell.activation.templates import last_started
from upswell.api.clock import format_duration
from upswell.control.activation.assignment import ServiceConfig, require_fresh_caches
from upswell.control.activation.observer import Listers, Observer
from upswell.control.activation.route import Route, RouteSpec
from upswell.control.activation.router import Router
from upswell.control.activation.standby_manager import ManagersByPod, StandbyManager
from upswell.control.activation.status import ActivationStatus
from upswell.control.activation.wake_up import WakeContext, WakeUp
from upswell.control.interfaces import ActivationView, SleepView
from upswell.control.replicas import Intent
from upswell.kube.client import KubeError
from upswell.kube.discovery import NotScalableError
from upswell.runtime.retry import RepeatFilter, wait_at_most
from upswell.scaling.recommendation import Rule
from upswell.sources.pods import Pod

_RETRY_SECONDS = 10.0
_CAUSES = {
    Action.WAKE_FOR_REQUEST: "a request is waiting",
    Action.WAKE_FOR_TEMPLATE: "the template changed during sleep, and is started once to try it",
    Action.WAKE_FOR_RELEASE: "its activation is being removed",
}


class ActivationReconciler:
    """Drives the lifecycle of the target behind one Service. It runs after every change, and every few seconds.

    That of a RevisionSet's Service only keeps the route and the slice, since each revision has one of its own.
    """

    def __init__(self, router: Router, context: WakeContext, listers: Listers, managers: ManagersByPod) -> None:
        self.router = router
        self.state: lifecycle.State | None = None
        """None until the first observation."""
        self.wake_up: WakeUp | None = None
        """The latest, whether or not it has ended."""
        self._context, self._listers, self._managers = context, listers, managers
        self._observer = Observer(router, listers)
        self._standby = StandbyManager(context, router, self._observer, managers, self.pods_changed)
        self._status = ActivationStatus(context.recorder, router.config.autoscaler)
        self._observed: Observed | None = None
        self._was_reached = False
        self._write_error, self._retry_at = "", dict[Action, float]()
        self._changed = asyncio.Event()
        router.follow_service(None)
        self._task = asyncio.create_task(self._run())

    @property
    def config(self) -> ServiceConfig:
        return self.router.config

    @property
    def route(self) -> Route | None:
        return self.router.route

    @property
    def waits_for_events(self) -> bool:
        """It is on standby, and the activators tell of any request."""
        return self._standby.is_on_standby and self.route is not None and self.route.service.selector is None

    def follow(self, config: ServiceConfig) -> None:
        if config != self.config:
            self.router.config = config
            self.enqueue()

    def stop(self, end_route: Callable[[Route], None]) -> None:
        """Unless `end_route` withdraws the route, the activators keep it for its next owner."""
        self._task.cancel()
        self._standby.stop()
        if self.wake_up:
            self.wake_up.task.cancel()
        if self.route:
            end_route(self.route)

    def enqueue(self) -> None:
        self._changed.set()

    def selects(self, labels: dict[str, str]) -> bool:
        scale = self._observer.target.scale
        return bool(scale and scale.selector and scale.selector.matches(labels))

    def pods_changed(self) -> None:
        """The activators learn of a pod at once, even while we wait for the API server."""
        self._publish()
        self.enqueue()
        if self.wake_up:
            self.wake_up.pods_changed.set()

    def activators_changed(self, *, membership: bool) -> None:
        route, state = self.route, self.state
        if route:
            route.reports_changed.set()
        is_unstored = route and state and state.mode is Mode.PROXY and not route.has_propagated
        is_confirming = (state and state.phase is Phase.DRAINING) or self._standby.phase is standby.Phase.HOLDING
        if membership or is_unstored or is_confirming:
            self.enqueue()

    def view(self) -> ActivationView:
        if self.state is None or self._observed is None:
            return ActivationView()
        evidence, problem, bypass = self._observed.evidence, self.router.problem, self._observer.bypass
        view = self._status.view(self.state, evidence, problem, bypass, self.route, self.wake_up)
        if self.state.phase is Phase.ASLEEP and self._follows_requests_alone:
            view = replace(view, waits_for_request=True)
        manager = self._standby
        if manager.run is None and evidence.standby is None:
            return view
        if view.status and manager.run and self.state.phase is Phase.STANDBY:
            view.status["message"] = "; ".join(filter(None, (manager.run.describe(), view.status["message"])))
        return replace(
            view,
            standby=manager.condition,
            needs_no_scrape=self.waits_for_events,
            replacing=int(manager.needs_extra_pod),
            retiring=manager.retiring,
        )

    def sleep_view(self) -> SleepView:
        """The activators' figures in it are the very latest, since a wake-up may be waiting for it."""
        state, route, observed, now = self.state, self.route, self._observed, time.monotonic()
        if state is None or route is None or observed is None:
            return SleepView()
        load, scale = route.load(), self._observer.target.scale
        evidence = replace(observed.evidence, held=load.held, in_flight=load.in_flight, idle_seconds=load.idle)
        # A route that has no pods, because they are draining, cannot prove again that they are reachable.
        is_reachable = observed.are_pods_reachable or not (evidence.has_ready_pod and route.serving_pods)
        is_wakeable = is_reachable and not (self.router.problem or evidence.unwakeable or route.outage())
        return SleepView(
            wants_pod=lifecycle.wants_pod(
                replace(observed, evidence=evidence, replicas=scale.replicas if scale else None)
            ),
            is_waking=self._is_waking,
            held_since=load.held_since,
            hold_timeout=self.config.activation.hold_timeout,
            idle_for=idle_for_a_pool(evidence, awake_for=now - state.awake_since, now=now) if is_wakeable else None,
            is_on_standby=self._standby.is_on_standby,
            can_hold=is_wakeable and not evidence.has_selector and load.complete and not any(load.tcp_per_pod.values()),
            requests_by_pod=load.per_pod,
        )

    async def _run(self) -> None:
        failures = RepeatFilter()
        while True:
            self._changed.clear()
            try:
                await self._reconcile()
                failures.is_new(None)
            except Exception as error:
                await failures.back_off(f"the Service {'/'.join(self.router.key)}", error)
            if self.state and self.state.phase is Phase.RELEASED:
                self._context.caches.changes.notify()
                return
            await wait_at_most(self._changed, self._rest())

    def _rest(self) -> float:
        """How long the next reconciliation may wait, if no event comes first."""
        state, route, activation, manager = self.state, self.route, self.config.activation, self._standby
        if (manager.run and not manager.is_on_standby) or (state and state.phase.is_drowsy):
            return 0.25
        if state is None or route is None or route.leaving or not self._follows_requests_alone:
            return 2 if self.waits_for_events else 1
        if state.phase is Phase.ASLEEP and route.has_propagated:
            return 5
        is_serving = state.phase is Phase.AWAKE and state.has_ready_pod
        sleeps_late = not activation.standby and activation.idle_after >= 60
        return 2 if self.waits_for_events or (is_serving and sleeps_late) else 1

    @property
    def _follows_requests_alone(self) -> bool:
        """A schedule, a pool and a RevisionSet can each want a pod, or none, without an event."""
        autoscaler = self.config.autoscaler
        if autoscaler is None or ((spec := autoscaler.spec_now) and spec.schedules):
            return False
        return not (self.config.parents or self._context.caches.pools.covers(self.router.key[0]))

    async def _reconcile(self) -> None:
        if self._observed is None and self.config.needs_cache_check:
            await require_fresh_caches(self._context.client, self._context.caches, self.router.key[0])
        await self._follow_target()
        router, target, template = self.router, self._observer.target, self._observer.template
        if self.config.ports is not None and template.body is None:
            await self._read_template()  # It tells on which ports the revision's pods listen.
        if router.follow_service(template.body):
            self.state = None
        self._resume_wake_up()
        self._standby.take_up_marked_pod()
        config, now = self.config, time.monotonic()
        router.problem = router.find_problem(target)
        self._observed = observed = self._observe(now)
        self._was_reached |= observed.are_pods_reachable
        self.state, actions = lifecycle.step(self.state or lifecycle.recover(observed, now), observed, now)
        evidence = observed.evidence
        if self.wake_up and self.state.wants_standby:
            self.wake_up.timeline.end()
        self._standby.reconcile(
            evidence.standby, is_wanted=self.state.wants_standby, has_held_requests=evidence.held > 0, now=now
        )
        self._publish()
        for action in actions:
            if now >= self._retry_at.get(action, -math.inf):
                await self._do(action)
        if self.route and Action.DELETE_SLICE not in actions and self.state.phase is not Phase.RELEASED:
            if not self._is_waking:
                await self._read_template()
                router.choose_activators(target, template.body, only_first_time=True)
            await router.store(config, self.state.mode)
            workload = self._observer.workload
            await self._status.diagnose_pods(config.autoscaler, self.state, target, workload, self.wake_up)

    async def _follow_target(self) -> None:
        if self._observer.target.ref != self.config.target:
            # A wake-up under way is of a target that is no longer ours. Its pod is dealt with as a stray, and so
            # is one on standby.
            if self.wake_up:
                self.wake_up.task.cancel()
            self._standby.stop()
            self.wake_up, self.state, self._observer = None, None, Observer(self.router, self._listers)
            self._standby = StandbyManager(
                self._context, self.router, self._observer, self._managers, self.pods_changed
            )
            self._status = ActivationStatus(self._context.recorder, None)
            if self.route:
                self.route.forget_target()
        try:
            await self._observer.target.refresh()
        except KubeError as error:
            # The autoscaler reports it. The route goes on with the last scale, if there has been one.
            if self._observer.target.scale is None and not (self._observed or isinstance(error, NotScalableError)):
                raise

    @property
    def _is_waking(self) -> bool:
        return self.wake_up is not None and not self.wake_up.task.done()

    def _observe(self, now: float) -> Observed:
        if self.wake_up and self._observer.workload.pods:
            self.wake_up.timeline.pod_exists()
        is_refused = now < self._retry_at.get(Action.SCALE_TO_ZERO, -math.inf)
        observed = self._observer.observe(
            is_waking=self._is_waking,
            in_trouble=self._status.trouble is not None,
            write_error=f"cannot scale to 0: {self._write_error}" if is_refused else None,
            now=now,
        )
        if self._standby.is_on_standby or (self._standby.is_restoring and not observed.is_wanted):
            return replace(observed, is_on_standby=self._standby.is_on_standby, is_restoring=not observed.is_wanted)
        return observed

    def _publish(self) -> None:
        """While the target drains, the route has no pods. So a request is held, and none is on a pod that goes."""
        route, state, observer, autoscaler = self.route, self.state, self._observer, self.config.autoscaler
        if route is None or state is None or self.router.awaits_ports(observer.target, observer.template):
            return
        pods, scale, template = observer.workload.pods, observer.target.scale, observer.template.body
        schedule = autoscaler.off_schedule if autoscaler else None
        is_stopping = self._observed is not None and self._observed.evidence.off_reason is not None
        running = [pod for pod in pods if not self._standby.is_held(pod)]
        spec = RouteSpec(
            pods=[] if state.phase is Phase.DRAINING or is_stopping else running,
            withholds_pods=bool(pods) and not running,
            hook_ports=observer.hook_ports(route.service, self.config.activation.standby),
            reports_requests=state.wants_standby,
            replicas=scale.replicas if scale else 0,
            activation=self.config.activation,
            mode=state.mode,
            beacons=self.wake_up.beacons if self.wake_up else {},
            refusal=f"this Service is {schedule.off_reason}" if schedule else None,
            template=template,
            selector=scale.selector if scale else None,
            scrape_paths=scrape_paths(autoscaler.parsed.spec if autoscaler else None, template),
            may_check_replies=self._may_check_replies(route, state),
        )
        self.router.publish(route, spec)
        self._status.report_cut_connections(autoscaler, pods, route.load().tcp_per_pod)

    def _may_check_replies(self, route: Route, state: lifecycle.State) -> bool:
        """The pods may count an activator's check as a request, so after the first it comes only with others."""
        if route.service.selector is None:
            return not state.wants_standby
        activity = self._observer.activity or PodActivity()
        return not self._was_reached or (activity.was_just_busy(now=time.monotonic()) and not state.phase.is_drowsy)

    async def _do(self, action: Action) -> None:
        if action in _CAUSES:
            self._wake(_CAUSES[action], for_request=action is Action.WAKE_FOR_REQUEST)
        elif action is Action.SCALE_TO_ZERO:
            await self._scale_to_zero()
        elif action is Action.CHOOSE_ACTIVATORS:
            self.router.choose_activators(self._observer.target, self._observer.template.body)
        else:
            if action is not Action.DELETE_SLICE:
                self._retry_at[action] = time.monotonic() + _RETRY_SECONDS
            await self.router.edit_service(action, self._observer.target)

    def _wake(self, cause: str, *, for_request: bool = False, found: Pod | None = None) -> None:
        config, route = self.config, self.route

        def is_needed() -> bool:
            return not for_request or bool(route and route.load().held)

        if route and self._observer.template.id:
            route.started_template = self._observer.template.id
        self.wake_up = WakeUp(
            self._context,
            config.autoscaler,
            config.activation,
            self._observer.target,
            route,
            cause=cause,
            is_needed=is_needed,
            is_idle=lambda: self.state is not None and self.state.is_idle,
            found=found,
        )
        self.wake_up.task.add_done_callback(lambda _: self.enqueue())

    def _resume_wake_up(self) -> None:
        """A first pod may be left from an earlier owner, or from a call whose answer was lost."""
        if self.config.is_wanted and not self._is_waking:
            for pod in self._context.caches.pods.first_pods(self.router.key[0]):
                if pod.lifecycle.woken_by == self.config.autoscaler_uid and self.selects(pod.labels):
                    self._wake("a wake-up was under way", found=pod)
                    return

    async def _scale_to_zero(self) -> None:
        observer, route, state, autoscaler = self._observer, self.route, self.state, self.config.autoscaler
        scale, pods = observer.target.scale, observer.workload.pods
        if autoscaler is None or scale is None or state is None or route is None:
            return

        def is_still_wanted() -> bool:
            now = time.monotonic()
            _, actions = lifecycle.step(state, self._observe(now), now)
            return self.config.autoscaler is autoscaler and Action.SCALE_TO_ZERO in actions

        schedule = autoscaler.off_schedule
        off_reason = schedule.off_reason if schedule else observer.stop_reason
        why = f"no request for {format_duration(self.config.activation.idle_after)}"
        why = "it was started only to try its template, and no request came" if state.is_trial else why
        rule, bounds = Rule.SCHEDULE if schedule else Rule.ASLEEP, observer.bounds
        if bounds and bounds.is_zero and not schedule:
            rule = Rule.REVISION_SET
        elif (grant := observer.empty_grant()) and not schedule:
            rule, why = Rule.CAPACITY_POOL, grant.why
        intent = Intent(
            target=observer.target,
            based_on=scale,
            replicas=0,
            autoscaler=autoscaler,
            rule=rule.value,
            why=off_reason or f"{why}; activators now hold the Service's requests",
            still_wanted=is_still_wanted,
        )
        try:
            if not await self._context.writer.apply(intent):
                return
        except KubeError as error:
            self._write_error, self._retry_at[Action.SCALE_TO_ZERO] = str(error), time.monotonic() + _RETRY_SECONDS
        else:
            route.mark_terminating(pods)
            self._status.fell_asleep(has_failed=state.is_cold and not off_reason)
            if scalers := self._listers.scalers.sets.get(autoscaler.identity):
                scalers.forget_load()
        self.enqueue()

    async def _read_template(self) -> None:
        template, target = self._observer.template, self._observer.target
        before = template.id
        if (present := await template.refresh()) is None:
            return
        if present is not before:
            self.enqueue()
        if route := self.route:
            has_replicas = bool(target.scale and target.scale.replicas)
            route.started_template = last_started(route.started_template, present, has_replicas=has_replicas)

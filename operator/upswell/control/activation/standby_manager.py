"""Starting and ending the standbys of one target, and restoring the pods that no target looks after."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Callable

from upswell.activation.standby import Phase
from upswell.api.activation import Standby
from upswell.control.activation.observer import Observer
from upswell.control.activation.router import Router
from upswell.control.activation.standby_planner import StandbyPlanner, digest, hooks_refusal
from upswell.control.activation.standby_run import StandbyRun
from upswell.control.activation.wake_up import WakeContext
from upswell.control.standby_pod import StandbyPod
from upswell.kube.client import KubeError
from upswell.kube.fence import Fence, run_fenced
from upswell.kube.informer import Identity
from upswell.runtime.conditions import Condition
from upswell.sources.pods import Pod

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 5.0
"""Between two tries, if the first did not get as far as standby."""
_UNREAD_SECONDS = 5.0
_STRAY_SECONDS = 10.0

ManagersByPod = dict[str, "StandbyManager"]
"""By a pod's UID, who runs its standby. Two Services can lead to one pod, as while one of them is being released."""


class StandbyManager:
    """Keeps one target's last pod on standby for as long as its lifecycle wants that."""

    def __init__(
        self,
        context: WakeContext,
        router: Router,
        observer: Observer,
        managers: ManagersByPod,
        on_change: Callable[[], None],
    ) -> None:
        self.run: StandbyRun | None = None
        self._context, self._router, self._observer, self._managers = context, router, observer, managers
        self._planner, self._on_change = StandbyPlanner(), on_change
        self._settings: Standby | None = None
        self._refusal: Condition | None = None
        self._not_before = -math.inf

    @property
    def phase(self) -> Phase:
        return self.run.state.phase if self.run else Phase.DONE

    @property
    def is_on_standby(self) -> bool:
        return self.phase is Phase.STANDBY

    @property
    def needs_extra_pod(self) -> bool:
        return self.run is not None and self.run.needs_extra_pod

    @property
    def retiring(self) -> frozenset[str]:
        """The pod that any scale-down must remove first."""
        return frozenset([self.run.uid] if self.run and self.phase is Phase.RETIRING else ())

    @property
    def is_restoring(self) -> bool:
        """A pod that only waits for its quota needs nothing more of this run."""
        is_active = self.run is not None and not self.run.is_over_quota
        return is_active or any(map(self.is_held, self._observer.workload.pods))

    @property
    def condition(self) -> Condition | None:
        """None if standby is not asked for."""
        if (run := self.run) and (run.is_over_quota or self.phase is Phase.REPLACING):
            message = f"pod {run.name} cannot grow back, and serves at its small size: {run.obstacle}"
            return Condition(False, "GrowthBlocked", message)
        if run and run.needs_extra_pod:
            return Condition(False, "GrowthBlocked", f"pod {run.name} could not grow back, and is being replaced")
        return self._refusal or self._planner.condition if self._settings else None

    def is_held(self, pod: Pod) -> bool:
        """Whether the pod must get no request. The mark alone says so, until somebody has taken the pod up."""
        run = owner.run if (owner := self._managers.get(pod.uid)) else None
        return run.is_held if run else pod.standby is not None and pod.standby.mark.resume is not None

    def stop(self) -> None:
        if self.run:
            self.run.stop()
            del self._managers[self.run.uid]
        self.run = None

    def take_up_marked_pod(self) -> None:
        """One may be left from an earlier owner. A RevisionSet's Service leaves that to its revisions."""
        if self.run is None and self._router.config.split is None:
            marked = (pod for pod in self._observer.workload.pods if pod.standby and pod.uid not in self._managers)
            if pod := next(marked, None):
                self._start(pod, None)

    def reconcile(self, settings: Standby | None, *, is_wanted: bool, has_held_requests: bool, now: float) -> None:
        route, pods = self._router.route, self._observer.workload.pods
        self._settings, self._refusal = settings, None
        if settings and route:
            self._refusal = hooks_refusal(settings, route.service, self._observer.hook_ports(route.service, settings))
        self._planner.follow(settings, self._observer.template.body)
        is_wanted &= self._refusal is None
        for pod in pods if has_held_requests else ():
            if (owner := self._managers.get(pod.uid, self)) is not self:
                owner.give_way(now)
        is_due = is_wanted and self.run is None and now >= self._not_before and len(pods) == 1
        if is_due and settings and pods[0].uid not in self._managers and self._planner.has_work(settings):
            self._start(pods[0], settings)
        if run := self.run:
            if is_wanted and run.plan and self.is_on_standby and self._is_page_unread(now):
                # A pod at its limit may be too slow for its page, which is all that shows its requests.
                self._planner.was_too_small(run.plan)
                self._not_before = now + _PAUSE_SECONDS
            is_edited = settings is not None and run.plan is not None and run.plan.mark.settings != digest(settings)
            run.advance(is_wanted=is_wanted and not is_edited and now >= self._not_before)
            if run.state.phase is Phase.DONE:
                self.stop()
                self._not_before = now + _PAUSE_SECONDS * (is_wanted and not run.has_reached_standby)

    def give_way(self, now: float) -> None:
        """Another Service holds a request for the pod."""
        self._not_before = now + _PAUSE_SECONDS
        self._on_change()

    def _is_page_unread(self, now: float) -> bool:
        route, run, activity = self._router.route, self.run, self._observer.activity
        is_limited = bool(run and run.plan and any(size.limit for size in run.plan.small.values()))
        is_read = route is not None and route.service.selector is not None
        return is_limited and is_read and activity is not None and now - activity.read_at > _UNREAD_SECONDS

    def _start(self, pod: Pod, settings: Standby | None) -> None:
        self._managers[pod.uid], target = self, self._observer.target
        self.run = StandbyRun(
            self._context, self._router, target, self._planner, pod, settings=settings, on_change=self._on_change
        )


async def restore_strays(
    context: WakeContext, managers: ManagersByPod, fence_of: Callable[[str, str], Fence | None]
) -> None:
    """`fence_of` takes a namespace and the name of a target.

    A pod's autoscaler may have been deleted with its Service, or turned to another target.
    """
    since, reported, pods = dict[Identity, float](), set[Identity](), context.caches.pods

    async def restore(identity: Identity) -> None:
        since[identity], name = time.monotonic(), "/".join(identity[:2])
        try:
            obstacle = await StandbyPod(context.client, identity).restore()
        except KubeError as error:
            obstacle = str(error)
        if obstacle is None:
            log.info("restored the pod %s, which was left on standby", name)
        elif identity not in reported:
            reported.add(identity)
            log.warning("the pod %s was left on standby, and cannot grow back yet: %s", name, obstacle)

    while True:
        await asyncio.sleep(1)
        marked = ((key, pod) for key in pods.on_standby if (pod := pods.named(*key)) and pod.uid not in managers)
        finders = {
            Identity(*key, pod.uid): functools.partial(fence_of, key[0], pod.standby.mark.target)
            for key, pod in marked
            if pod.standby
        }
        strays, now = [it for it, find_fence in finders.items() if find_fence()], time.monotonic()
        since = {it: since.get(it, now) for it in strays}
        reported.intersection_update(strays)
        due = (it for it in strays if now - since[it] > _STRAY_SECONDS)
        await asyncio.gather(*(run_fenced(finders[it], functools.partial(restore, it)) for it in due))

"""Carrying out one wake-up. `upswell.activation.wake` decides each step, and this file makes the calls."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from upswell.activation import wake
from upswell.activation.wake import Action, Phase
from upswell.api.activation import Activation, Placement
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.targets import Target, is_observed
from upswell.control.activation import first_pod
from upswell.control.activation.route import Route
from upswell.control.activation.timeline import WakeTimeline
from upswell.control.interfaces import Placer
from upswell.control.options import ActivationOptions
from upswell.control.recorder import Recorder
from upswell.control.replicas import Intent, ReplicaWriter
from upswell.kube.client import JSON_PATCH, ApiError, FencedError, Json, KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.resources import PODS
from upswell.link.beacon import beacon_command, new_secret
from upswell.runtime.retry import RepeatFilter, wait_at_most
from upswell.sources.pod_lifecycle import DELETION_COST, OUR_COST
from upswell.sources.pods import Pod

_REFUSED_PAUSE = 2.0
_MOST_BEACON_FAILURES = 10_000
_TWIN_SECONDS = 5.0
"""The longest that one hand-over keeps the others waiting for its twin to come and go."""


class _FailedError(Exception):
    """An action can never succeed. The text says why."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WakeContext:
    """What all wake-ups call on, and what they share."""

    client: KubeClient
    caches: Caches
    writer: ReplicaWriter
    recorder: Recorder
    placer: Placer | None
    options: ActivationOptions
    failed_beacons: dict[str, None] = field(default_factory=dict)
    """The UIDs of ReplicaSets whose pods cannot have a beacon. A new template may bring a pull secret."""
    twins: dict["WakeUp", float] = field(default_factory=dict)
    """When each wake-up that expects a twin raised its replicas. Two twins must not count on the same room."""


class WakeUp:
    """One wake-up of one target, which runs as a task of its own so that the route is kept up meanwhile.

    With `found`, it takes up a first pod that exists already. `is_needed` says whether its cause still holds, and
    `is_idle` whether the target could sleep.
    """

    def __init__(
        self,
        context: WakeContext,
        autoscaler: Autoscaler | None,
        activation: Activation,
        target: Target,
        route: Route | None,
        *,
        cause: str,
        is_needed: Callable[[], bool],
        is_idle: Callable[[], bool],
        found: Pod | None = None,
    ) -> None:
        self.timeline = WakeTimeline(context.recorder, autoscaler, target)
        self.beacons: dict[str, str] = {}
        self.pods_changed = asyncio.Event()
        self.refusal: str | None = None
        """Why the target cannot be scaled up."""
        self._context, self._client, self._namespace = context, context.client, target.namespace
        self._autoscaler, self._activation, self._target, self._route = autoscaler, activation, target, route
        self._cause, self._is_needed, self._is_idle = cause, is_needed, is_idle
        self._is_reported = found is not None
        self._name, self._uid = (found.name, found.uid) if found else ("", "")
        self._body: Json | None = None
        self._own_cost: str | None = None
        self._beacon_for: str | None = None
        """The UID of the ReplicaSet whose template our pod adds a beacon to."""
        self._state = wake.State(since=time.monotonic())
        if found:
            self._state = wake.recover(self._observe(), time.monotonic())
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self._expect_no_twin())

    @property
    def uncounted(self) -> int:
        return int(not (self._state.is_counted or self.task.done()))

    async def _run(self) -> None:
        succeeded, failure, pause, failures = None, None, 0.02, RepeatFilter()
        while True:
            if self._name and self._body is None and not self._state.is_counted:
                with contextlib.suppress(KubeError):
                    self._body = await self._client.get(PODS.path(self._namespace, self._name), timeout=3)
            self.pods_changed.clear()
            observed = self._observe(succeeded, failure)
            self._state, actions = wake.step(self._state, observed, time.monotonic())
            self._record(observed)
            if self._state.phase is Phase.DONE:
                return
            succeeded = failure = None
            try:
                for action in actions:
                    succeeded = action if await self._do(action) else None
            except _FailedError as error:
                failure = str(error)
            except FencedError:
                return
            except Exception as error:
                await failures.back_off(f"waking {self._target.ref}", error)
            if succeeded or failure:
                pause = 0.02
            else:
                pause = min(1.0, pause * 1.5) if actions else pause
                await wait_at_most(self.pods_changed, pause if actions else 0.1 if observed.is_hazard_passing else 1)

    def _record(self, observed: wake.Observed) -> None:
        if self._state.fallback_reason:
            self.timeline.fell_back(self._state.fallback_reason)
        if observed.pod and observed.pod.beacon_failed:
            self._give_up_beacon(observed.pod.trouble or "")
        if self._state.has_own_cost:
            self._expect_no_twin()

    def _expect_no_twin(self) -> None:
        self._context.twins.pop(self, None)
        if self._context.placer:
            self._context.placer.twin_lock.release(self)

    def _pod(self) -> Pod | None:
        pod = self._context.caches.pods.named(self._namespace, self._name)
        return pod if pod and pod.uid == self._uid else None

    def _observe(self, succeeded: Action | None = None, failure: str | None = None) -> wake.Observed:
        pod, scale, (hazard, is_passing) = self._pod(), self._target.scale, self._twin_hazard()
        grace = self._body["spec"].get("terminationGracePeriodSeconds", 0) if self._body else 0
        workload = scale.workload(self._context.caches.pods, self._namespace, self._target.ref) if scale else None
        return wake.Observed(
            pod=_first_pod(pod, grace, has_beacon=self._beacon_for is not None) if pod else None,
            replicas=scale.replicas if scale else 0,
            succeeded=succeeded,
            failure=failure,
            twin_hazard=hazard,
            is_hazard_passing=is_passing,
            has_twin=bool(workload and scale and len(workload.pods) > scale.replicas),
            has_other_ready_pod=bool(workload and any(it.uid != self._uid for it in workload.ready)),
            is_needed=self._is_needed(),
            is_idle=self._is_idle(),
            hold_timeout=self._activation.hold_timeout,
        )

    def _twin_hazard(self) -> tuple[str | None, bool]:
        """Why a twin could do harm, and whether that is only because we cannot judge yet."""
        placer, now = self._context.placer, time.monotonic()
        if placer is None or not self._name or self._state.is_counted:
            return None, False
        is_crowded = any(it is not self and now - since < _TWIN_SECONDS for it, since in self._context.twins.items())
        if is_crowded or self._body is None or not placer.synced:
            return "the room for a second pod is not known yet", True
        return placer.twin_hazard(self._body), False

    async def _do(self, action: Action) -> bool:
        """False if it is too early."""
        match action:
            case Action.CREATE_POD:
                return await self._create()
            case Action.COUNT_POD:
                return await self._has_room_for_twin() and await self._scale_up(keeps_first_pod=True)
            case Action.SCALE_UP:
                return await self._scale_up(keeps_first_pod=False)
            case Action.HAND_OVER:
                return await self._hand_over()
            case Action.RESTORE_COST:
                metadata = {"uid": self._uid, "annotations": {DELETION_COST: self._own_cost, OUR_COST: None}}
                with contextlib.suppress(ApiError):
                    await self._client.patch(PODS.path(self._namespace, self._name), {"metadata": metadata})
                return True
            case Action.DELETE_POD:
                return await self._delete()

    async def _has_room_for_twin(self) -> bool:
        """It is judged again once the twins of other replicas have come and gone."""
        if (placer := self._context.placer) is None:
            return True
        placer.twin_lock.want(self, _TWIN_SECONDS)
        if not await placer.twin_lock.wait(1):
            return False
        if self._twin_hazard()[0]:
            placer.twin_lock.release(self)
            return False
        return True

    async def _create(self) -> bool:
        caches, autoscaler, ref, scale = self._context.caches, self._autoscaler, self._target.ref, self._target.scale
        if autoscaler is None or caches.autoscalers.older_rival(autoscaler):
            raise _FailedError("the PodAutoscaler is not acting")
        if self._activation.placement is Placement.SCHEDULER:
            raise _FailedError("activation.placement is Scheduler")
        if caches.pools.grant_of(autoscaler):
            raise _FailedError("a hand-over's second pod could take room that its CapacityPool has given to another")
        if ref.identity[:2] != ("apps", "Deployment"):
            raise _FailedError(f"only a Deployment's pod can be handed over, and the target is a {ref.kind}")
        if (placer := self._context.placer) is None:
            raise _FailedError("placement is off in the operator")
        if not caches.pod_watch.synced:
            raise _FailedError("our view of the pods is not current")
        if scale is None or (workload := scale.workload(caches.pods, self._namespace, ref)) is None or workload.pods:
            raise _FailedError("the pods from before the sleep have not been deleted yet")
        try:
            rollout = await self._read_rollout()
            if rollout.fallback_reason or rollout.replica_set is None:
                raise _FailedError(rollout.fallback_reason)
            manifest = first_pod.manifest(rollout.deployment, rollout.replica_set, autoscaler.identity)
            self._body = await self._place(placer, manifest, rollout.replica_set["metadata"]["uid"])
        except FencedError:
            raise
        except KubeError as error:
            raise _FailedError(str(error)) from error
        self._name, self._uid = self._body["metadata"]["name"], self._body["metadata"]["uid"]
        self.timeline.placed(node := self._body["spec"]["nodeName"])
        self._is_reported = True
        self._context.recorder.scaled(autoscaler, 0, 1, "Wake", f"{self._cause}; the first pod was created on {node}")
        return True

    async def _place(self, placer: Placer, manifest: Json, replica_set: str) -> Json:
        options, route = self._context.options, self._route
        node = next(iter(route.load().holding_nodes), None) if route else None

        async def create(pod: Json) -> Json:
            creation = await placer.create_pod(self._namespace, pod, preferred_node=node)
            if creation.pod is None:
                raise _FailedError(creation.verdict.reason)
            return creation.pod

        if not (self._activation.beacon and options.beacon_image) or replica_set in self._context.failed_beacons:
            return await create(manifest)
        secret = self.beacons[manifest["metadata"]["name"]] = new_secret()
        activators = sorted(route.chosen if route else (), key=lambda activator: activator.node != node)
        command = beacon_command([activator.address for activator in activators], options.beacon_port, secret)
        self._beacon_for = replica_set
        try:
            return await create(first_pod.with_beacon(manifest, options.beacon_image, command))
        except ApiError as refusal:
            if refusal.status not in (400, 403, 422):
                raise
            # A policy on registries or a quota may be against the beacon alone. If so, the bare pod is admitted.
            self.beacons.clear()
            created = await create(manifest)
            self._give_up_beacon(str(refusal))
            return created

    def _give_up_beacon(self, cause: str) -> None:
        failed, replica_set, self._beacon_for = self._context.failed_beacons, self._beacon_for, None
        if replica_set and self._autoscaler:
            failed[replica_set] = None
            if len(failed) > _MOST_BEACON_FAILURES:
                del failed[next(iter(failed))]
            message = f"first pods get no beacon until the template changes, because it failed: {cause}"
            self._context.recorder.warn(self._autoscaler, "BeaconFailed", message)

    async def _scale_up(self, *, keeps_first_pod: bool) -> bool:
        """Write the replica that the wake-up stands for. Others that the load called for may be there already."""
        target = self._target
        if self._name:
            self._context.twins.setdefault(self, time.monotonic())
        if (scale := await target.refresh()) is None:
            return True
        # Only a count that we wrote left our pod out. Any other, such as this very write retried, includes it.
        wanted = max(1, scale.replicas + (keeps_first_pod and scale.replicas == target.written))
        why = f"{self._cause}; the scheduler places the pod, because {self._state.fallback_reason}"
        intent = Intent(
            target=target,
            based_on=scale,
            replicas=wanted,
            autoscaler=self._autoscaler,
            rule="Wake",
            why=None if self._is_reported else why,
        )
        try:
            is_done = wanted == scale.replicas or await self._context.writer.apply(intent)
        except ApiError as error:
            self.refusal = f"cannot scale {target.ref}: {error}"
            await asyncio.sleep(_REFUSED_PAUSE)
            raise _FailedError(self.refusal) from error
        self.refusal = None
        return is_done

    async def _hand_over(self) -> bool:
        rollout, pod = await self._read_rollout(), self._pod()
        replica_set, replicas = rollout.replica_set, rollout.deployment["spec"].get("replicas", 0)
        if pod is None:
            return False
        hash_label = first_pod.TEMPLATE_HASH
        if replica_set is None or replica_set["metadata"]["labels"].get(hash_label) != pod.labels.get(hash_label):
            raise _FailedError("the template changed during the wake-up")
        if replicas == 0 or pod.lifecycle.finished:
            raise _FailedError("the first pod is no longer wanted")
        # Any sooner, and the ReplicaSet could still believe that it has no room for the pod.
        if replica_set["spec"]["replicas"] < replicas or not is_observed(replica_set):
            return False
        self._own_cost = replica_set["spec"]["template"]["metadata"].get("annotations", {}).get(DELETION_COST)
        patch = first_pod.new_owner(pod, replica_set)
        try:
            await self._client.patch(PODS.path(self._namespace, pod.name), patch, content_type=JSON_PATCH)
        except ApiError as error:
            if error.status not in (400, 403, 404, 422):
                raise
            raise _FailedError(f"the hand-over was refused: {error}") from error
        return True

    async def _delete(self) -> bool:
        """The pod first finishes its requests. One that has none, and is not ready, needs no grace period."""
        route, pod = self._route, self._pod()
        if route and not await route.retire(self._uid):
            return False
        is_unused = pod and pod.ready_since is None and not (route and route.requests_by_pod().get(self._uid))
        options = {"preconditions": {"uid": self._uid}, **({"gracePeriodSeconds": 1} if is_unused else {})}
        with ignoring(404, 409):
            await self._client.delete(PODS.path(self._namespace, self._name), options)
        return True

    async def _read_rollout(self) -> first_pod.Rollout:
        if (scale := self._target.scale) is None:
            raise _FailedError(f"{self._target.ref} does not exist")
        try:
            return await first_pod.read_rollout(
                self._client, self._namespace, self._target.ref.name, str(scale.selector)
            )
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            raise _FailedError(str(error)) from error


def _first_pod(pod: Pod, grace_seconds: float, *, has_beacon: bool) -> wake.FirstPod:
    lifecycle = pod.lifecycle
    return wake.FirstPod(
        is_ours=lifecycle.woken_by is not None,
        is_accepted=lifecycle.accepted,
        is_running=lifecycle.phase == "Running",
        is_ready=pod.ready_since is not None,
        is_terminating=lifecycle.leaving,
        trouble=lifecycle.trouble or (lifecycle.phase if lifecycle.finished else None),
        grace_seconds=grace_seconds,
        has_beacon=has_beacon,
        # A registry that is down fails the other containers too.
        beacon_failed=lifecycle.troubled == (first_pod.BEACON,),
    )

"""Moving load, and objects that come and go. Each activity clears up after itself when the run ends."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import aiohttp

from faults.checks import FULL_CPU, has_mark, is_first_pod, is_whole
from faults.tenant import TARGET, bare_pod, page, workload
from support.cluster import is_ready
from support.specs import activator_source, pod_source
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, ENDPOINT_SLICES, PODS, SERVICES


class Churn:
    def __init__(self, tenant, seed):
        self.ending = asyncio.Event()
        self.answers = Counter()
        """To the requests that were sent to sleeping targets."""
        self.standby_answers = Counter()
        """To those that were sent to a target whose pod was marked for standby."""
        self._tenant = tenant
        self._seed = seed

    def start(self):
        def dice(name):
            return random.Random(f"{self._seed} {name}")

        self.ending.clear()
        activities = [
            *(self._swing(f"swing-{it.lower()}", it, dice(it)) for it in ("KPA", "APA", "Adaptive")),
            self._visit("visitor", dice("visitor")),
            self._grow_unseen("grower"),
            self._race_for_gpus(dice("racers")),
            self._stand_by("rester", dice("rester")),
            *(self._sleep_and_wake(f"sleeper-{gpus}", gpus, dice(gpus)) for gpus in (0, 1)),
        ]
        return [asyncio.create_task(activity) for activity in activities]

    async def goes_on_after(self, seconds):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ending.wait(), seconds)
        return not self.ending.is_set()

    async def _swing(self, name, strategy, dice):
        """The load goes beyond both bounds. Now and then a pod dies, or the window is edited."""
        tenant = self._tenant
        await tenant.create(DEPLOYMENTS, workload(name, 2, load=TARGET, ours=strategy == "KPA"))
        await tenant.autoscale(name, pod_source(), 2, 5, scalingStrategy=strategy)
        while await self.goes_on_after(dice.uniform(3, 9)):
            total, event = TARGET * dice.choice([0, 0, 1, 3, 4, 20]), dice.random()
            pods = list(filter(is_ready, await tenant.listed(PODS, f"app={name}")))
            for pod in pods:
                await tenant.annotate(pod, {"metrics-page": page(total / len(pods))})
            if event < 0.15 and pods:
                await tenant.delete(pods[0]["metadata"]["name"], PODS)
            elif event < 0.3:
                await tenant.patch(AUTOSCALERS, name, {"spec": {"observeWindowSeconds": 2 + int(20 * event)}})
        await tenant.delete(name, AUTOSCALERS, DEPLOYMENTS)

    async def _visit(self, prefix, dice):
        """Half of the names are used again at once, under a new UID."""
        tenant = self._tenant
        for number in itertools.count():
            name = f"{prefix}-{number // 2}"
            await tenant.autoscale(name, tenant.external(name, TARGET * dice.randrange(6)), 1, 3)
            await tenant.create(DEPLOYMENTS, workload(name))
            goes_on = await self.goes_on_after(dice.uniform(1, 8))
            await tenant.delete(name, *dice.sample([AUTOSCALERS, DEPLOYMENTS], 2))
            if not goes_on:
                return

    async def _grow_unseen(self, prefix):
        """While watches stall, it grows and its load moves to the new pods. The old ones then look idle."""
        tenant = self._tenant

        async def ready_pods(name, count):
            while len(pods := list(filter(is_ready, await tenant.listed(PODS, f"app={name}")))) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.25)
            return pods

        async def load(pods, each):
            for pod in pods:
                await tenant.annotate(pod, {"metrics-page": page(each)})

        for name in (f"{prefix}-{number}" for number in itertools.count()):
            await tenant.create(DEPLOYMENTS, workload(name, 1, load=20 * TARGET))
            await load(old := await ready_pods(name, 1), TARGET / 2)
            await tenant.autoscale(name, pod_source(), 1, 2, needed=2)
            stalls = tenant.stalls
            while await self.goes_on_after(0.1) and tenant.stalls == stalls:
                pass
            if not self.ending.is_set():
                await load(old, 20 * TARGET)
                await ready_pods(name, 2)
                await load(old, 0)
            goes_on = await self.goes_on_after(25)
            await tenant.delete(name, AUTOSCALERS, DEPLOYMENTS)
            if not goes_on:
                return

    async def _race_for_gpus(self, dice):
        """Waves of pods that ask for more than there is."""
        names, racers = (f"racer-{number}" for number in itertools.count()), []
        while await self.goes_on_after(dice.uniform(1, 3)):
            wanted = dice.choice([0, 3, 7, 9])
            dice.shuffle(racers)
            while len(racers) > max(0, wanted - 3):
                await self._tenant.delete(racers.pop(), PODS)
            while len(racers) < wanted:
                racers.append(name := next(names))
                await self._tenant.create(PODS, bare_pod(workload(name, gpus=dice.choice([1, 1, 2]))))
        for name in racers:
            await self._tenant.delete(name, PODS)

    async def _sleep_and_wake(self, prefix, gpus, dice):
        """The Service outlives our slice, or the garbage collector would do the operator's work for it."""
        tenant = self._tenant
        for name in (f"{prefix}-{number}" for number in itertools.count()):
            await tenant.create(DEPLOYMENTS, workload(name, 0, gpus=gpus))
            ports = [{"name": "http", "port": 80, "targetPort": "http"}]
            await tenant.create(SERVICES, {"metadata": {"name": name}, "spec": {"ports": ports}})
            activation = {"service": name, "idleAfter": "2s", "holdTimeout": "20s"}
            await tenant.autoscale(name, activator_source(target=2), 0, 2, activation=activation)
            for _ in range(dice.randint(1, 3)):
                await self._wake(name, dice.choice([1, 6]), patience=10)
            if dice.random() < 0.5:
                await self._wake(name, 1, patience=dice.uniform(0.02, 0.3))  # It is deleted in mid-wake.
            else:
                await self._until_none(PODS, f"app={name}", is_first_pod)
            await tenant.delete(name, AUTOSCALERS)
            await self._until_none(ENDPOINT_SLICES, f"{SERVICE_NAME}={name},{MANAGED_BY}={US}")
            await self._until_none(PODS, f"app={name}", is_first_pod)
            await tenant.delete(name, SERVICES, DEPLOYMENTS)
            if self.ending.is_set():
                return

    async def _stand_by(self, prefix, dice):
        """Requests come at any moment of a suspension. The engine answers 500 to one that gets to it meanwhile."""
        tenant = self._tenant
        for name in (f"{prefix}-{number}" for number in itertools.count()):
            body, label = workload(name), f"app={name}"
            body["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": FULL_CPU}}
            await tenant.create(DEPLOYMENTS, body)
            ports = [{"name": "http", "port": 80, "targetPort": "http"}]
            await tenant.create(SERVICES, {"metadata": {"name": name}, "spec": {"ports": ports}})
            activation = {"service": name, "idleAfter": "1h", "standby": {"after": "1s", "engine": True}}
            await tenant.autoscale(name, activator_source(), 0, 2, activation=activation)
            for number in range(rounds := dice.randint(3, 8)):
                # After a hook has failed there is no standby with hooks for minutes, so the wait has an end.
                for _ in range(300):
                    if is_marked := any(map(has_mark, await tenant.listed(PODS, label))):
                        break
                    if not await self.goes_on_after(0.1):
                        break
                await asyncio.sleep(dice.choice([0, 0.1, 0.3, 3]))
                if is_marked and number < rounds - 1 and (addresses := await self._activator_addresses(name)):
                    self.standby_answers.update(await asyncio.gather(*(request(it, 60) for it in addresses)))
            await tenant.delete(name, AUTOSCALERS)
            await self._until_none(PODS, label, lambda pod: is_ready(pod) and not is_whole(pod))
            for pod in filter(is_ready, await tenant.listed(PODS, label)):
                self.standby_answers.update([await request(f"{pod['status']['podIP']}:8000", 10)])
            await self._until_none(ENDPOINT_SLICES, f"{SERVICE_NAME}={name},{MANAGED_BY}={US}")
            await tenant.delete(name, SERVICES, DEPLOYMENTS)
            if self.ending.is_set():
                return

    async def _activator_addresses(self, name):
        """Follows our slice as a node's proxy would."""
        slices = await self._tenant.listed(ENDPOINT_SLICES, f"{SERVICE_NAME}={name},{MANAGED_BY}={US}")
        endpoints = (slices[0].get("endpoints") or ()) if slices else ()
        return [f"{it['addresses'][0]}:{slices[0]['ports'][0]['port']}" for it in endpoints]

    async def _until_none(self, resource, label, matches=bool):
        while any(map(matches, await self._tenant.listed(resource, label))):  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    async def _wake(self, name, requests, patience):
        """Waits until it sleeps."""
        while await self.goes_on_after(0.5):
            if (addresses := await self._activator_addresses(name)) and not await self._tenant.listed(
                PODS, f"app={name}"
            ):
                await asyncio.gather(
                    *(self._request(addresses[it % len(addresses)], patience) for it in range(requests))
                )
                return

    async def _request(self, address, patience):
        self.answers.update([await request(address, patience)])


async def request(address, patience):
    """Returns the reply's status, or why there was none."""
    options = {"json": {"max_tokens": 40}, "timeout": aiohttp.ClientTimeout(total=patience)}
    try:
        async with aiohttp.request("POST", f"http://{address}/v1/completions", **options) as response:
            return str(response.status)
    except TimeoutError:
        return "client left"
    except aiohttp.ClientError as error:
        return type(error).__name__

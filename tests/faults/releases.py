"""RevisionSets: one that is shipped again and again under load, and some that come and go."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import aiohttp

from faults.checks import AllowedCounts
from faults.release_checks import FAILS_REQUESTS, NEED, NEVER_READY, split_of
from faults.tenant import workload
from support.cluster import sandbox_annotations
from support.specs import activator_source
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND
from upswell.cache.slices import MANAGED_BY, SERVICE_NAME, US
from upswell.kube.resources import ENDPOINT_SLICES, REVISION_SETS
from upswell.runtime.conditions import READY, condition_of

_LATEST = [{"latest": True, "percent": 100}]
_RATE, _PAGES_PER_COMPLETION = 50, 4
_TOKENS, _TARGET = 36, 2
"""Ten completions a second, of 1.08 s each, need 6 pods."""
_PAGE_SECONDS = 2


def _template(version, flaw=None):
    """A revision that fails its requests is one whose metrics page hangs, since most of the load asks for that."""
    template = workload("revision")["spec"]["template"]
    template["metadata"]["annotations"] |= sandbox_annotations({flaw: "true"} if flaw else {})
    template["spec"]["containers"][0]["image"] = f"server:{version}"
    del template["metadata"]["labels"]
    return template


class Releases:
    def __init__(self, tenant, churn, seed):
        self.steps = Counter()
        """Those that were seen through to their outcome."""
        self.answers = Counter()
        self._tenant, self._churn = tenant, churn
        self._dice, self._visitors_dice = (random.Random(f"{seed} {it}") for it in ("releases", "visiting sets"))
        self._spells = itertools.count(1)
        self._edits = Counter()

    def start(self):
        spell = next(self._spells)
        activities = self._ship_again_and_again(f"shop{spell}"), self._visit_with_sets(f"stall{spell}")
        return [asyncio.create_task(activity) for activity in activities]

    async def _ship_again_and_again(self, name):
        await self._create(name, revisionHistoryLimit=2)
        load = asyncio.create_task(self._load(name))
        try:
            await self._until(name, "Serving")
            for step, spec, outcome in self._plan():
                spec = spec(await self._status(name)) if callable(spec) else spec
                await self._edit(name, spec)
                # The next edit may come in mid-move, but the last move must end.
                is_cut_short = outcome is None or self._dice.random() < 0.2
                if is_cut_short and await self._churn.goes_on_after(self._dice.uniform(2, 10)):
                    continue
                if outcome:
                    await self._until(name, outcome)
                    self.steps[step] += 1
                    if self._churn.ending.is_set():
                        break
        finally:
            load.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await load
        await self._tenant.delete(name, REVISION_SETS)

    def _plan(self):
        """Each step has the fields to change, and the reason of `Ready` that it should come to."""

        def split(status):
            traffic = split_of(status)
            old = {"revision": max(traffic, key=traffic.get), "percent": 80}
            return {
                "template": _template(version + 3),
                "traffic": [old, {"latest": True, "percent": 20, "tag": "next"}],
            }

        for version in itertools.count(1, 4):
            yield "broken", {"template": _template(version, FAILS_REQUESTS)}, "RevisionRejected"
            yield "shipped", {"template": _template(version + 1)}, "Serving"
            yield "never ready", {"template": _template(version + 2, NEVER_READY)}, None
            yield "taken back", {"template": _template(version + 1)}, "Serving"
            yield "split", split, "Serving"
            yield "promoted", {"traffic": _LATEST}, "Serving"
            yield "rolled back", {"template": _template(version + 1)}, "Serving"

    async def _visit_with_sets(self, prefix):
        """Each is deleted at any moment of its life. Half of the names are used again at once, under a new UID."""
        dice = self._visitors_dice
        for name in (f"{prefix}x{number // 2}" for number in itertools.count()):
            await self._create(name, traffic=[_LATEST[0] | {"tag": "next"}])
            if await self._churn.goes_on_after(dice.uniform(0.1, 8)) and dice.random() < 0.5:
                await self._edit(name, {"template": _template(1)})
                await self._churn.goes_on_after(dice.uniform(0.1, 8))
            await self._tenant.delete(name, REVISION_SETS)
            if self._churn.ending.is_set():
                return

    async def _create(self, name, **spec):
        scaling = {
            "maxReplicas": NEED,
            "observeWindowSeconds": 10,
            "metricsSources": [activator_source(target=_TARGET)],
        }
        spec |= {"template": _template(0), "autoscaling": scaling}
        self._allow_a_revision(name)
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
        await self._tenant.create(REVISION_SETS, body)

    async def _edit(self, name, spec):
        if "template" in spec:
            self._allow_a_revision(name)
            about = spec["template"]["metadata"]  # A merge patch would keep the last template's flaw.
            about["annotations"] = (
                sandbox_annotations(dict.fromkeys([FAILS_REQUESTS, NEVER_READY])) | about["annotations"]
            )
        await self._tenant.patch(REVISION_SETS, name, {"spec": spec})

    def _allow_a_revision(self, name):
        self._edits[name] += 1
        self._tenant.allowed_counts[f"{name}-{self._edits[name]}"] = AllowedCounts(0, NEED)

    async def _status(self, name):
        """Waits for one that describes the present spec."""
        while True:
            body = await self._tenant.get(REVISION_SETS, name)
            if body.get("status", {}).get("observedGeneration") == body["metadata"]["generation"]:
                return body["status"]
            await asyncio.sleep(0.25)

    async def _until(self, name, reason):
        while condition_of(status := await self._status(name), READY)["reason"] != reason or "move" in status:  # noqa: ASYNC110
            await asyncio.sleep(0.25)

    async def _load(self, name):
        """At a constant rate, to the endpoints that our slice last showed, as a node's proxy would."""
        addresses, loop = [], asyncio.get_running_loop()

        async def follow_the_slice():
            while True:
                for body in await self._tenant.listed(ENDPOINT_SLICES, f"{SERVICE_NAME}={name},{MANAGED_BY}={US}"):
                    addresses[:] = (
                        f"{it['addresses'][0]}:{body['ports'][0]['port']}" for it in body["endpoints"] or ()
                    )
                await asyncio.sleep(1)

        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with session, asyncio.TaskGroup() as group:
            group.create_task(follow_the_slice())
            began = loop.time()
            for number in itertools.count():
                await asyncio.sleep(began + number / _RATE - loop.time())
                if addresses:
                    is_page = bool(number % (_PAGES_PER_COMPLETION + 1))
                    group.create_task(self._request(session, addresses[number % len(addresses)], is_page))

    async def _request(self, session, address, is_page):
        if is_page:  # Asking for JSON makes it a user's request, where a scrape would not count.
            method, path, seconds, options = (
                "GET",
                "metrics",
                _PAGE_SECONDS,
                {"headers": {"Accept": "application/json"}},
            )
        else:
            method, path, seconds, options = "POST", "v1/completions", 20, {"json": {"max_tokens": _TOKENS}}
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with session.request(method, f"http://{address}/{path}", timeout=timeout, **options) as response:
                await response.read()
                outcome = str(response.status)
        except TimeoutError:
            outcome = "client left"
        except aiohttp.ClientError as error:
            outcome = type(error).__name__
        self.answers[f"{method} {outcome}"] += 1

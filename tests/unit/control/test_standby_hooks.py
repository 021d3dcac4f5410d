"""Planning and calling hooks, against servers on loopback."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from aiohttp import web

from support import engine_pages
from support.ports import unused_port
from upswell.activation.standby import Outcome
from upswell.api.activation import Standby
from upswell.cache.services import Service
from upswell.control.activation.standby_planner import StandbyPlanner, hooks_refusal
from upswell.control.standby_pod import StandbyPod
from upswell.kube.client import FencedError, KubeClient
from upswell.kube.informer import Identity
from upswell.sources.standby_mark import Call, Size

LOOPBACK = "127.0.0.1"
HOOKS = {"suspend": {"path": "/a"}, "resume": {"path": "/b"}}


@contextlib.asynccontextmanager
async def serving(handle):
    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, 0).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def caller(is_fenced=False):
    client = SimpleNamespace(is_fenced=is_fenced)
    client.require_fence = lambda: KubeClient.require_fence(client)
    return StandbyPod(client, Identity("a", "b", "uid"))


def service(*ports):
    ports = [{"name": name, "port": 80 + index, "targetPort": target} for index, (name, target) in enumerate(ports)]
    return Service.of({"metadata": {"namespace": "a", "name": "web", "uid": "uid"}, "spec": {"ports": ports}})


def pod(qos="Burstable", container=None, **spec):
    server = {"name": "server", "resources": {"requests": {"cpu": "1"}}, **(container or {})}
    status = {"podIP": LOOPBACK, "qosClass": qos, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"uid": "uid"}, "spec": {"containers": [server], **spec}, "status": status}


@pytest.mark.parametrize(
    ("page", "calls"),
    [
        (engine_pages.vllm, [("/sleep?level=1&mode=wait", b""), ("/wake_up", b"")]),
        (
            engine_pages.sglang,
            [(f"/{verb}_memory_occupation", b'{"tags": ["kv_cache"]}') for verb in ("release", "resume")],
        ),
    ],
)
async def test_an_engines_own_hooks_keep_its_weights_and_its_requests(page, calls):
    heard = []

    async def handle(request):
        if request.method == "POST":
            heard.append((request.raw_path, await request.read()))
            assert request.content_type == "application/json" or not request.body_exists
        return web.Response(text=page(0, 0, 1, 0))

    async with serving(handle) as port:
        plan = await StandbyPlanner().plan(pod(), Standby(engine=True), service(("http", port)))
        answers = [await caller().call(LOOPBACK, hook) for hook in (plan.suspend, plan.mark.resume)]
    assert (heard, {it.outcome for it in answers}) == (calls, {Outcome.DONE})


@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        ("/204", Outcome.DONE),
        ("/404", Outcome.REFUSED),
        ("/400", Outcome.FAILED),
        ("/307", Outcome.FAILED),
        ("/hang", Outcome.UNKNOWN),
        ("/drop", Outcome.UNKNOWN),
    ],
)
async def test_a_hook_is_sent_once_and_its_answer_says_what_may_have_happened(path, outcome):
    heard = []

    async def handle(request):
        heard.append(request.path)
        if request.path == "/drop":
            request.transport.abort()
        if not request.path[1:].isdecimal():
            await asyncio.Event().wait()
        return web.Response(status=int(request.path[1:]), headers={"Location": "/204"}, reason="secret")

    async with serving(handle) as port:
        answer = await caller().call(LOOPBACK, Call(port, path, 3 if path == "/hang" else 60))
    assert (answer.outcome, heard, "secret" in answer.cause) == (outcome, [path], False)


async def test_a_hook_that_cannot_have_arrived_changed_nothing_and_a_former_leader_sends_none():
    hook = Call(unused_port(), "/a", 10)
    assert (await caller().call(LOOPBACK, hook)).outcome is Outcome.REFUSED
    with pytest.raises(FencedError):
        await caller(is_fenced=True).call(LOOPBACK, hook)


async def test_a_pod_on_its_nodes_network_gets_no_hook_and_still_shrinks():
    planner = StandbyPlanner()
    plan = await planner.plan(pod(hostNetwork=True), Standby(**HOOKS), service(("http", 8000)))
    assert (plan.suspend, plan.mark.resume, plan.small) == (None, None, {"server": Size(10)})
    assert "node's network" in planner.condition.message


async def test_a_limit_leaves_room_for_a_probe_that_we_cannot_time_and_rises_after_a_failure():
    planner, web_service = StandbyPlanner(), service(("http", 8000))
    probed = pod("Guaranteed", {"livenessProbe": {"exec": {"command": ["true"]}}})
    assert (await planner.plan(probed, Standby(), web_service)).small == {"server": Size(250, 250)}

    sizes = []
    while plan := await planner.plan(pod("Guaranteed"), Standby(), web_service):
        sizes.append(plan.small["server"].limit)
        planner.was_too_small(plan)
    assert (sizes, planner.condition.reason) == ([10, 40, 160, 640], "NothingToShrink")


@pytest.mark.parametrize(("port", "exposed"), [(None, ["tls"]), (8000, [""]), ("web", [""]), (9000, [])])
def test_only_the_port_that_a_hook_is_on_must_be_read_as_http(port, exposed):
    mixed = service(("tls", "secure"), ("", "web"))
    settings = Standby(**{name: hook | {"port": port} for name, hook in HOOKS.items()})
    ports = mixed.hook_ports(settings, {"secure": 8443, "web": 8000})

    assert [it.name for it in ports] == exposed
    assert not any(it.listening_on(20000, only_http=True).detect for it in ports)
    refusal = hooks_refusal(settings, mixed, ports)
    assert "relayed as TCP" in refusal.message if port is None else refusal is None

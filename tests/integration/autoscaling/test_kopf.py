import asyncio
import contextlib
import gc
import weakref

import kopf
import pytest
import yaml

from support.cluster import SERVICE_ACCOUNTS, eventually, operator_process
from support.relay import Relay, failure
from support.scaling import Tenant
from upswell.control import kopf_host
from upswell.kube.client import KubeClient
from upswell.kube.resources import AUTOSCALERS, LEASES, PODS
from upswell.runtime import garbage


def watchers():
    return [task for task in asyncio.all_tasks() if task.get_name().startswith("watcher for")]


@pytest.fixture(autouse=True)
async def the_operators_loop_without_its_signals(monkeypatch):
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "add_signal_handler", lambda *_: None)
    loop.set_exception_handler(kopf_host.report_lost_error)
    yield
    loop.set_exception_handler(None)


def new_host(client, namespace, *resources):
    host = kopf_host.KopfHost(client.credentials, resources, (namespace,))
    kopf.on.event(AUTOSCALERS.api_version, AUTOSCALERS.plural, registry=host.registry)(lambda **_: None)
    return host


@contextlib.asynccontextmanager
async def running_kopf(host, before_restart=None):
    running = asyncio.create_task(host.run(reclaim_signals=lambda: None, before_restart=before_restart))
    try:
        yield running
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_kopf_keeps_nothing_of_an_object_so_a_missed_deletion_leaks_nothing(kube, namespace):
    host, memos = new_host(kube, namespace, AUTOSCALERS, SERVICE_ACCOUNTS), []

    @kopf.on.event("v1", "serviceaccounts", registry=host.registry)
    async def note(memo, **_):
        memos.append(weakref.ref(memo))

    def all_are_forgotten():
        garbage.collect_all()
        return memos and all(memo() is None for memo in memos)

    async with running_kopf(host) as running:
        await eventually(all_are_forgotten, interval=0.5)
        assert not running.done()


async def test_a_burst_of_events_is_let_go_without_waiting_for_the_garbage_collector(kube, namespace):
    host, bodies, names = new_host(kube, namespace, AUTOSCALERS, SERVICE_ACCOUNTS), [], set()

    @kopf.on.event("v1", "serviceaccounts", registry=host.registry)
    async def note(event, **_):
        bodies.append(event["object"])
        names.add(event["object"]["metadata"]["name"])

    created = {f"account-{number}" for number in range(20)}
    gc.disable()
    try:
        async with running_kopf(host):
            for name in created:
                await kube.create(SERVICE_ACCOUNTS.path(namespace), {"metadata": {"name": name}})
            await eventually(lambda: created <= names and not any(bodies))
    finally:
        gc.enable()


async def test_a_watcher_that_fails_takes_the_others_with_it_and_none_is_kept(cluster, namespace, monkeypatch, caplog):
    caplog.set_level("CRITICAL", "kopf")  # pytest would keep the tracebacks.
    caplog.set_level("ERROR", "asyncio")
    monkeypatch.setattr(kopf_host, "_RESTART_PAUSE", 0)
    watched, restarted = [], asyncio.Event()
    ended = weakref.WeakSet()

    def nothing_holds_them():
        garbage.collect_all()
        return not ended

    async def refuse_one_kind_once_the_other_is_watched(request, _):
        if request.path.endswith(f"/{failing.plural}"):
            await eventually(lambda: watched)
            ended.update(watchers())
            return failure(500)
        watched.extend([request.path] * ("watch" in request.query))
        return None

    async def stay_stopped():
        restarted.set()
        await asyncio.Event().wait()

    async with Relay(cluster).running() as relay, await KubeClient.connect(relay.kubeconfig) as client:
        relay.intercept = refuse_one_kind_once_the_other_is_watched
        host = new_host(client, namespace, AUTOSCALERS, PODS)
        host.settings.networking.error_backoffs = ()
        kopf.on.event("v1", "pods", registry=host.registry)(lambda **_: None)
        for failing in AUTOSCALERS, PODS:  # noqa: B007
            watched.clear()
            restarted.clear()
            async with running_kopf(host, stay_stopped):
                await eventually(restarted.is_set)
                assert watched
                assert watchers() == []
                await eventually(nothing_holds_them, interval=0.5)
                assert "Unclosed" not in caplog.text


async def test_of_errors_that_nobody_looked_at_only_a_watchers_goes_unreported(kube, namespace, caplog):
    async def fail():
        raise OSError(asyncio.current_task().get_name())

    async with running_kopf(new_host(kube, namespace, AUTOSCALERS)):
        (watcher,) = await eventually(watchers)
        await asyncio.wait([asyncio.create_task(fail(), name=name) for name in (watcher.get_name(), "ours")])

        def reported():
            garbage.collect_all()
            return [str(record.exc_info[1]) for record in caplog.records if "never retrieved" in record.message]

        assert await eventually(reported) == ["ours"]


async def test_a_kubeconfigs_tls_server_name_reaches_kopf_too(cluster, kube, namespace, tmp_path):
    async def pass_on(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", int(kube.server.rpartition(":")[2]))
        await asyncio.gather(pass_on(reader, server_writer), pass_on(server_reader, writer))

    # The API server's certificate does not name the tunnel's address.
    async with await asyncio.start_server(tunnel, "127.0.0.2", 0) as listener:
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        server = f"https://127.0.0.2:{listener.sockets[0].getsockname()[1]}"
        config["clusters"][0]["cluster"] |= {"server": server, "tls-server-name": "kubernetes"}
        (tmp_path / "config").write_text(yaml.safe_dump(config))

        async with operator_process(tmp_path / "config", "--no-leader-election", "-n", namespace) as operator:
            tenant = Tenant(kube, namespace)
            await tenant.autoscale()
            await tenant.condition("Ready", "TargetNotFound")
            assert "Traceback" not in operator.log


async def test_an_operator_whose_kopf_alone_fails_is_unready_and_does_not_lead(cluster, kube, namespace):
    async def refuse_kopf(request, _):
        return failure(502) if request.headers["User-Agent"].startswith("kopf") else None

    async def blames_kopf():
        with contextlib.suppress(OSError):
            status, text = await operator.get("/readyz")
            return status == 503 and "kopf is not watching podautoscalers" in text and "502" in text

    async def leases():
        return (await kube.get(LEASES.path(namespace)))["items"]

    async with Relay(cluster).running() as relay:
        relay.intercept = refuse_kopf
        flags = "--no-placement", "-n", namespace, "--lease-namespace", namespace
        async with operator_process(relay.kubeconfig, *flags, wait=False) as operator:
            await eventually(blames_kopf, 60)
            assert not await leases()

            relay.intercept = None
            await eventually(operator.ready)
            await eventually(leases)

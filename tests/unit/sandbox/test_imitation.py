import asyncio
import json
import socket
import subprocess
import sys

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import eventually
from upswell.sandbox.imitation import VllmImitation
from upswell.sandbox.load import Load
from upswell.sandbox.processes import Process, free_port, python_module


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
async def serve():
    started = []

    async def serve(slots=8):
        started.append(server := VllmImitation(slots))
        await server.listen("127.0.0.1", port := free_port())
        return server, f"http://127.0.0.1:{port}"

    yield serve
    for server in started:
        await server.close()


async def metrics(http, url):
    async with http.get(f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}


async def test_the_metrics_show_the_slots_the_queue_and_the_finished_requests(http, serve):
    server, url = await serve(slots=4)
    await http.post(f"{url}/v1/completions", json={"max_tokens": 1})

    async with Load(lambda: [url], tokens=50_000) as load:
        load.set_concurrency(3)
        await eventually(lambda: server.slots.running == 3)
        assert (await metrics(http, url))["kv_cache_usage_perc"] == 0.75
        load.set_concurrency(7)
        await eventually(lambda: server.slots.waiting == 3)
        page = await metrics(http, url)

    assert (page["num_requests_running"], page["num_requests_waiting"], page["request_success_total"]) == (4, 3, 1)


@pytest.mark.parametrize(
    "body",
    ["", "{", "[]", '{"max_tokens": 0}', '{"max_tokens": "5"}', '{"max_tokens": true}', '{"max_tokens": 1e9}'],
)
async def test_a_bad_request_is_refused_with_a_reason(http, serve, body):
    _, url = await serve()

    response = await http.post(f"{url}/v1/completions", data=body)

    assert response.status == 400
    assert (await response.json())["error"]["message"].startswith("Bad request body: ")


async def test_load_goes_to_the_least_busy_server(serve):
    (first, first_url), (second, second_url) = await serve(), await serve()

    async with Load(lambda: [first_url, second_url], tokens=50_000) as load:
        load.set_concurrency(6)
        await eventually(lambda: (first.slots.running, second.slots.running) == (3, 3))


async def test_load_counts_refusals_as_failures(serve):
    server, url = await serve()
    await server.drain()

    async with Load(lambda: [url]) as load:
        load.set_concurrency(1)
        await eventually(lambda: load.failures)

    assert (load.served, list(load.failures)) == (0, ["HTTP 503"])


async def test_load_gives_up_a_connection_that_gets_no_answer(monkeypatch):
    monkeypatch.setattr("upswell.sandbox.load.CONNECT_SECONDS", 0.05)
    # Once a listener's backlog is full, Linux drops further SYNs.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        async with Load(lambda: [f"http://127.0.0.1:{full.getsockname()[1]}"]) as load:
            load.set_concurrency(1)
            await eventually(lambda: load.failures)

    assert list(load.failures) == ["cannot connect"]


async def test_the_load_program_reports_what_the_server_served(http, serve):
    _, url = await serve()
    command = python_module("upswell.sandbox.load", url, "--concurrency=3", "--seconds=0.3", "--tokens=1")

    report = json.loads(await asyncio.to_thread(subprocess.check_output, command))

    assert report == {"served": (await metrics(http, url))["request_success_total"], "failed": 0, "failures": {}}


async def test_the_server_program_finishes_its_requests_after_sigterm(http, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    process = await Process.start(
        "server", python_module("upswell.sandbox.imitation", f"--port={port}"), log=tmp_path / "log"
    )

    async def accepted():
        page = await metrics(http, url)
        return page["num_requests_running"] + page["request_success_total"] == 1

    try:
        await eventually(lambda: "listens" in process.log_text())
        request = asyncio.ensure_future(http.post(f"{url}/v1/completions", json={"max_tokens": 20}))
        await eventually(accepted)
    finally:
        status = await process.stop(grace=30)

    assert (status, (await request).status) == (0, 200)


def test_the_server_and_the_load_need_nothing_from_the_sandbox_extra():
    script = (
        "import sys; from upswell.sandbox.support import EXTRA_MODULES;"
        "sys.modules.update(dict.fromkeys(EXTRA_MODULES));"
        "import upswell.sandbox.imitation, upswell.sandbox.load, upswell.cli.cluster, upswell.cli.demo"
    )

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

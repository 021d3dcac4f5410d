import asyncio
import contextlib

import pytest

from upswell.kube.client import KubeClient, KubeError, Unreachable
from upswell.kube.fence import Fence, run_fenced
from upswell.sandbox.credentials import Credentials


@contextlib.asynccontextmanager
async def unanswered(tmp_path):
    """A client whose server reads and says nothing, and an event for the request's arrival."""
    arrived = asyncio.Event()

    async def listen(reader, writer):
        while await reader.read(4096):
            arrived.set()
        writer.close()

    async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        Credentials(tmp_path / "pki", ["127.0.0.1"]).write_kubeconfig(tmp_path / "kubeconfig", address)
        async with await KubeClient.connect(tmp_path / "kubeconfig") as client:
            yield client, arrived


async def test_a_call_with_no_answer_times_out(tmp_path):
    async with unanswered(tmp_path) as (client, _):
        with pytest.raises(Unreachable, match="no answer in time"):
            await client.get("/", timeout=0.05)


async def test_a_call_that_is_cancelled_as_it_times_out_stays_cancelled(tmp_path):
    """A frozen leader wakes to both at once. A task that took it for a time-out would outlive its term."""

    async def freeze_during_a_call():
        async with unanswered(tmp_path) as (client, arrived):
            call = asyncio.create_task(client.get("/", timeout=60))
            await arrived.wait()
            loop = asyncio.get_running_loop()
            loop.call_later(59, call.cancel)
            real_time = loop.time
            loop.time = lambda: real_time() + 120
            await asyncio.wait([call])
            return call.cancelled()

    # In a loop of its own, since the clock jumps.
    assert await asyncio.to_thread(asyncio.run, freeze_during_a_call())


@pytest.mark.parametrize("checks_passed", [1, 2, 3])
async def test_a_write_whose_allowance_ends_before_its_bytes_leave_is_not_sent(tmp_path, checks_passed):
    async with unanswered(tmp_path) as (client, arrived):
        allowances = iter([5] * checks_passed)
        client.is_fenced, fence = True, Fence(lambda: next(allowances, 0), is_open=True)
        with pytest.raises(KubeError):
            await run_fenced(lambda: fence, lambda: client.create("/", {"kind": "Binding"}))
        assert not arrived.is_set()

"""An operator process with a relay, an identity and a wall clock of its own."""

import base64
import contextlib
import json
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from faults.tenant import insist
from support.cluster import SERVICE_ACCOUNTS
from support.ports import unused_port
from support.relay import Relay
from upswell.sandbox.operator_process import Operator
from upswell.sandbox.processes import Process, python_module
from upswell.sandbox.support import SandboxError

HOME = "kube-system"
ACCOUNT = "upswell"
_FIXED_VOCABULARY = {"verb", "code", "reason", "result", "placement"}
"""Labels with a few values, whose series appear on first use and stay."""


def find_faketime():
    if found := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None):
        return found
    raise SandboxError("A Debian package is missing: apt-get install --no-install-recommends faketime")


async def issue_token(kube, account, **spec):
    path = SERVICE_ACCOUNTS.path(HOME, account, "token")
    return (await insist(kube.create, path, {"spec": {"expirationSeconds": 7 * 86400, **spec}}))["status"]["token"]


class Replica:
    def __init__(self, name, link_port, folder):
        self.name = name
        self.link_port = link_port
        self.killed = self.has_ended = self.is_frozen = False
        self._log = folder / f"{name}.log"
        self._clock = folder / f"{name}.clock"

    @contextlib.asynccontextmanager
    async def running(self, sandbox, kube, flags):
        token = await issue_token(kube, ACCOUNT)
        self.credential = "JTI=" + json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["jti"]
        """How the audit log knows this process."""
        self.set_clock(0)
        listen = f"127.0.0.1:{unused_port()}"
        async with Relay(sandbox, token).running() as self.relay:
            command = python_module(
                *("upswell", "operator", f"--kubeconfig={self.relay.kubeconfig}", f"--listen={listen}"),
                *(f"--link-listen=127.0.0.1:{self.link_port}", *flags),
            )
            self.process = await Process.start(self.name, ["env", *self._clock_settings(), *command], log=self._log)
            self._operator = Operator(self.process, listen)
            try:
                yield self
            finally:
                await self.process.stop()
                for leftover in f"faketime_shm_{self.process.pid}", f"sem.faketime_sem_{self.process.pid}":
                    Path("/dev/shm", leftover).unlink(missing_ok=True)

    async def kill(self, grace=0):
        self.killed = True
        await self.process.stop(grace=grace)
        self.has_ended = True

    async def leave(self):
        await self.kill(grace=20)

    async def shards(self):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            return float((await self._operator.get("/metrics"))[1].partition("\nupswell_owned_shards ")[2].split()[0])
        return 0

    def _clock_settings(self):
        return (
            f"LD_PRELOAD={find_faketime()}",
            f"FAKETIME_TIMESTAMP_FILE={self._clock}",
            "FAKETIME_CACHE_DURATION=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "FAKETIME_FORCE_MONOTONIC_FIX=0",
            "NO_FAKE_STAT=1",
        )

    def set_clock(self, offset):
        """Within two seconds, this process alone sees the wall clock off by so many seconds."""
        draft = self._clock.with_suffix(".draft")
        draft.write_text(f"{offset:+d}\n")
        draft.replace(self._clock)

    async def is_ready(self):
        return await self._operator.ready()

    async def leads(self):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            return "\nupswell_leader 1" in (await self._operator.get("/metrics"))[1]
        return False

    async def usage(self):
        page = (await self._operator.get("/metrics"))[1]
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        values = {sample.name: sample.value for sample in samples}
        process = psutil.Process(self.process.pid)
        api_sockets = sum(it.raddr[1:] == (self.relay.port,) for it in process.net_connections("tcp4"))
        return {
            "memory_mb": round(process.memory_info().rss / 1e6, 1),
            "memory_blocks": int(values["upswell_memory_blocks"]),
            "tasks": int(values["upswell_tasks"]),
            "api_sockets": api_sockets,
            "other_files": process.num_fds() - api_sockets,
            "series": sum(not _FIXED_VOCABULARY & sample.labels.keys() for sample in samples),
        }

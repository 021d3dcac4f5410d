"""The calls that put one pod on standby and bring it back: to the API server, and to the pod's own hooks."""

import asyncio
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from upswell.activation.standby import Outcome
from upswell.http.address import bracketed
from upswell.kube.client import STRATEGIC_PATCH, ApiError, Json, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import PODS
from upswell.sources.pods import named_ports
from upswell.sources.standby_mark import ANNOTATION, Call, Mark, PodStandby, Size, resize_patch

_CONNECT_SECONDS = 3.0
_NOT_RUN = (401, 403, 404, 405, 501)
"""With these, a server has turned the request away before any handler of the hook."""
_LEAST_GRACE = 1
_KUBELET_SECONDS = 5.0


class Answer(NamedTuple):
    """How a hook ended. The cause quotes nothing that the pod sent."""

    outcome: Outcome
    cause: str = ""


class StandbyPod:
    """One pod, by its UID. A mark or a resize names the version that it was based on, so it cannot land late."""

    def __init__(self, client: KubeClient, identity: Identity) -> None:
        self.identity = identity
        self._client, self._path = client, PODS.path(identity.namespace, identity.name)

    async def read(self) -> Json | None:
        """None if it is gone or going."""
        with ignoring(404):
            body = await self._client.get(self._path, timeout=3)
            if body["metadata"]["uid"] == self.identity.uid and "deletionTimestamp" not in body["metadata"]:
                return body
        return None

    async def write_mark(self, body: Json, mark: Mark | None) -> None:
        await self.annotate(body, {ANNOTATION: mark and str(mark)})

    async def annotate(self, body: Json, annotations: Json) -> None:
        metadata = {"resourceVersion": body["metadata"]["resourceVersion"], "annotations": annotations}
        await self._client.patch(self._path, {"metadata": metadata})

    async def resize(self, body: Json, sizes: Mapping[str, Size]) -> Json:
        if not sizes:
            return body
        metadata = {"resourceVersion": body["metadata"]["resourceVersion"]}
        patch = {"metadata": metadata, "spec": resize_patch(body["spec"], sizes)}
        return await self._client.patch(f"{self._path}/resize", patch, content_type=STRATEGIC_PATCH)

    async def delete(self, *, at_once: bool = False) -> None:
        options: Json = {"preconditions": {"uid": self.identity.uid}}
        with ignoring(404, 409):
            await self._client.delete(self._path, options | ({"gracePeriodSeconds": _LEAST_GRACE} if at_once else {}))

    async def call(self, address: str | None, hook: Call) -> Answer:
        """Redirects are not followed, so a hook goes to this address alone."""
        self._client.require_fence()
        if address is None:
            return Answer(Outcome.REFUSED, "the pod has no address of its own")
        headers = {"User-Agent": "upswell", **({"Content-Type": "application/json"} if hook.body else {})}
        try:
            async with asyncio.timeout(hook.timeout):
                url, patience = _url("http", address, hook.port, hook.path), min(_CONNECT_SECONDS, hook.timeout / 2)
                status = await _request("POST", url, headers, hook.body, connect_seconds=patience)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return Answer(Outcome.REFUSED, f"the operator cannot connect to the pod's port {hook.port}")
        except TimeoutError:
            return Answer(Outcome.UNKNOWN, f"it did not answer within hookTimeout, {hook.timeout:g} s")
        except (aiohttp.ClientError, OSError):
            return Answer(Outcome.UNKNOWN, "the connection ended without a whole answer")
        if 200 <= status < 300:
            return Answer(Outcome.DONE)
        return Answer(Outcome.REFUSED if status in _NOT_RUN else Outcome.FAILED, f"it answered with status {status}")

    async def restore(self) -> str | None:
        """Undo a standby that no autoscaler looks after. A pod that stays small keeps its mark, and this says why."""
        refusal = None
        if (found := await self._read_marked()) is None:
            return None
        body, mark = found[0], found[1].mark
        try:
            await self.resize(body, mark.missing(body["spec"]))
        except ApiError as error:
            if error.status not in (403, 422):
                raise
            refusal = str(error)
        if mark.resume:
            if mark.suspending or (await self.call(own_address(body), mark.resume)).outcome is not Outcome.DONE:
                await self.delete()
                return None
            resumed = {"uid": self.identity.uid, "annotations": {ANNOTATION: str(mark.after_resuming())}}
            await self._client.patch(self._path, {"metadata": resumed})
        deadline = time.monotonic() + _KUBELET_SECONDS
        while found := await self._read_marked():
            body, pod = found
            if pod.is_full_size:
                await self.write_mark(body, None)
                break
            if refusal or time.monotonic() > deadline:
                return refusal or pod.obstacle or "its kubelet has not resized it"
            await asyncio.sleep(_KUBELET_SECONDS / 10)
        return None

    async def _read_marked(self) -> tuple[Json, PodStandby] | None:
        body = await self.read()
        return (body, pod) if body and (pod := PodStandby.of(body)) else None


def own_address(body: Json) -> str | None:
    """A pod on the host's network has only its node's, where a port may be anyone's."""
    return None if body["spec"].get("hostNetwork") else body["status"].get("podIP")


def port_number(body: Json, port: int | str) -> int | None:
    return port if isinstance(port, int) else dict(named_ports(body["spec"])).get(port)


async def time_probe(body: Json, probe: Json) -> float | None:
    """The share of its timeout that the pod takes to answer a probe, at most 1. None if we cannot run it."""
    action, address, timeout = probe.get("httpGet"), own_address(body), probe.get("timeoutSeconds", 1)
    if not action or action.get("host") or address is None or (port := port_number(body, action["port"])) is None:
        return None
    url = _url(action.get("scheme", "http").lower(), address, port, "/" + action.get("path", "").removeprefix("/"))
    headers = {"User-Agent": "kube-probe/upswell"} | {it["name"]: it["value"] for it in action.get("httpHeaders", ())}
    began = time.monotonic()
    try:
        # A connection that a NetworkPolicy drops must run out first, or it would pass for a slow answer.
        async with asyncio.timeout(timeout):
            await _request("GET", url, headers, None, connect_seconds=timeout / 2)
    except (aiohttp.ClientError, ValueError):
        return None
    except TimeoutError:
        return 1
    return min(1, float((time.monotonic() - began) / timeout))


def _url(scheme: str, address: str, port: int, path: str) -> URL:
    return URL(f"{scheme}://{bracketed(address)}:{port}{path}", encoded=True)


async def _request(
    method: str, url: URL, headers: Mapping[str, str], body: str | None, *, connect_seconds: float
) -> int:
    """The reply's status, once its body has ended. Like the kubelet, we do not verify a pod's certificate."""
    limit = aiohttp.ClientTimeout(sock_connect=connect_seconds)
    async with (
        aiohttp.ClientSession(timeout=limit, auto_decompress=False) as session,
        session.request(method, url, headers=headers, data=body, allow_redirects=False, ssl=False) as response,
    ):
        async for _ in response.content.iter_any():
            pass
        return response.status

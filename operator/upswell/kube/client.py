"""Calls to the API server, as plain JSON, with a time-out on each."""

import asyncio
import contextlib
import os
import ssl
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, Self, TypedDict, Unpack

import aiohttp
import msgspec
from kubernetes_asyncio.client.rest import RESTClientObject

from upswell.kube.credentials import Credentials
from upswell.kube.errors import ApiError, CredentialsError, FencedError, KubeError, Unreachable, ignoring
from upswell.kube.fence import Fence, current_fence
from upswell.kube.resources import Resource

__all__ = [
    "JSON_PATCH",
    "MERGE_PATCH",
    "STRATEGIC_PATCH",
    "ApiError",
    "FencedError",
    "Json",
    "KubeClient",
    "KubeError",
    "Unreachable",
]

Json = dict[str, Any]
Params = dict[str, str]
Observer = Callable[[str, float, str | None], None]
"""Called after each call with its verb, its duration and, if it failed, its status code or "unreachable"."""

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

TIMEOUT = 10.0
_CONCURRENT_CALLS = 64
_THROTTLED_TRIES = 5
_LONGEST_RETRY_AFTER = 30.0


class CallOptions(TypedDict, total=False):
    """The options of `KubeClient.request` that every verb's method passes on."""

    accept: str
    timeout: float
    retry: bool


class KubeClient:
    """An asynchronous client of the API server, whose requests and replies are plain JSON.

    It bounds the number of calls in flight. If it `is_fenced`, it writes only for a task whose fence is held.
    """

    def __init__(self, credentials: Credentials, *, observer: Observer | None = None) -> None:
        self.credentials = credentials
        self.is_fenced = False
        self._observer = observer
        self._calls = asyncio.Semaphore(_CONCURRENT_CALLS)
        try:
            self._rest = RESTClientObject(credentials.configuration)
        except (OSError, ssl.SSLError) as error:
            raise CredentialsError(f"cannot load the cluster's certificates: {error}") from error
        trace = aiohttp.TraceConfig()
        trace.on_request_headers_sent.append(self._check_again)
        trace.on_request_chunk_sent.append(self._check_again)
        trace.freeze()
        self._rest.pool_manager.trace_configs.append(trace)

    @classmethod
    async def connect(cls, kubeconfig: str | os.PathLike[str] | None) -> Self:
        return cls(await Credentials.load(kubeconfig))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._rest.close()

    @property
    def server(self) -> str:
        return str(self.credentials.configuration.host).rstrip("/")

    async def get(self, path: str, params: Params | None = None, **options: Unpack[CallOptions]) -> Json:
        return await self.request("GET", path, params=params, **options)

    async def create(self, path: str, body: Json, params: Params | None = None, **options: Unpack[CallOptions]) -> Json:
        return await self.request("POST", path, body=body, params=params, **options)

    async def replace(self, path: str, body: Json, **options: Unpack[CallOptions]) -> Json:
        return await self.request("PUT", path, body=body, **options)

    async def patch(
        self,
        path: str,
        body: Json | list[Json],
        params: Params | None = None,
        *,
        content_type: str = MERGE_PATCH,
        **options: Unpack[CallOptions],
    ) -> Json:
        return await self.request("PATCH", path, body=body, params=params, content_type=content_type, **options)

    async def replace_status(self, resource: Resource, identity: tuple[str, str, str], status: Json) -> Json | None:
        """None if the object has just been deleted. The write fails if another of the same name has replaced it."""
        namespace, name, uid = identity
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        with ignoring(404):
            return await self.patch(resource.path(namespace, name, "status"), patch, content_type=JSON_PATCH)
        return None

    async def delete(
        self, path: str, body: Json | None = None, params: Params | None = None, **options: Unpack[CallOptions]
    ) -> Json:
        return await self.request("DELETE", path, body=body, params=params, **options)

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: Json | list[Json] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        timeout: float = TIMEOUT,
        retry: bool = True,
    ) -> Json:
        """Make one call. With `retry`, a 429 is tried again after the pause that the server asks for."""
        headers = {"Content-Type": content_type, "Accept": accept}
        tries_left = _THROTTLED_TRIES if retry else 1
        while True:
            tries_left -= 1
            try:
                async with self._calls:
                    return await self._call(method, path, params, body, headers, timeout)
            except ApiError as error:
                if error.status != 429 or not tries_left:
                    raise
                await asyncio.sleep(min(error.retry_after or 1.0, _LONGEST_RETRY_AFTER))

    async def _call(
        self, method: str, path: str, params: Params | None, body: object, headers: dict[str, str], timeout: float
    ) -> Json:
        headers = await self._authorized(headers)
        fence = self.require_fence() if method != "GET" else None
        # aiohttp's own time-out is rounded up, past the allowance, and swallows a cancellation that comes with it.
        unlimited = aiohttp.ClientTimeout()
        with self._observed(method), self._connection_errors():
            async with (
                asyncio.timeout(timeout),
                fence.writing() if fence else contextlib.nullcontext(),
                await self._send(method, path, params, body, headers, unlimited) as response,
            ):
                content = await response.read()
            return msgspec.json.decode(content, type=dict) if content else {}

    async def _check_again(
        self,
        _session: object,
        _context: object,
        part: aiohttp.TraceRequestHeadersSentParams | aiohttp.TraceRequestChunkSentParams,
    ) -> None:
        """Check the allowance again just before bytes leave, since the process may have been frozen meanwhile."""
        if part.method != "GET":
            self.require_fence()

    def require_fence(self) -> Fence | None:
        """Raises FencedError if the running task may not write."""
        if not self.is_fenced:
            return None
        if (fence := current_fence()) is None or not fence.held:
            raise FencedError("this replica does not hold the Lease for it")
        return fence

    async def stream(
        self, path: str, params: Params, *, accept: str = JSON, timeout: float
    ) -> AsyncGenerator[Json, None]:
        """The events of one watch request, which must end within `timeout`. An empty first event means connected."""
        headers = await self._authorized({"Accept": accept})
        limit = aiohttp.ClientTimeout(total=timeout, connect=5)
        with self._observed("WATCH"), self._connection_errors():
            response = await self._send("GET", path, params, None, headers, limit)
        with self._connection_errors():
            async with response:
                yield {}
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for line in filter(None, lines):
                        yield msgspec.json.decode(line)

    async def _authorized(self, headers: dict[str, str]) -> dict[str, str]:
        authorization = await self.credentials.authorization()
        return {**headers, "User-Agent": "upswell", **({"Authorization": authorization} if authorization else {})}

    async def _send(
        self,
        method: str,
        path: str,
        params: Params | None,
        body: object,
        headers: dict[str, str],
        limit: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        response: aiohttp.ClientResponse = await self._rest.request(
            method, self.server + path, params, headers, body, _preload_content=False, _request_timeout=limit
        )
        if response.status < 300:
            return response
        async with response:
            error = _api_error(response, await response.read())
        if error.status == 401:
            # The token may have been rotated or have expired: the next call uses a fresh one.
            await self.credentials.reload()
        raise error

    @contextlib.contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            if isinstance(error.__cause__, FencedError):  # aiohttp wraps what `_check_again` raises.
                raise error.__cause__ from None
            cause = "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
            if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(error, aiohttp.ClientSSLError):
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or cause
            raise Unreachable(f"cannot reach the API server at {self.server}: {cause}") from error

    @contextlib.contextmanager
    def _observed(self, verb: str) -> Iterator[None]:
        started, failure = time.monotonic(), None
        try:
            yield
        except KubeError as error:
            failure = str(error.status) if isinstance(error, ApiError) else "unreachable"
            raise
        finally:
            if self._observer:
                self._observer(verb, time.monotonic() - started, failure)


def _api_error(response: aiohttp.ClientResponse, content: bytes) -> ApiError:
    try:
        status = msgspec.json.decode(content, type=dict)
    except msgspec.DecodeError:
        status = {"message": content[:200].decode(errors="replace").strip()}
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(
        response.status,
        status.get("reason") or "",
        status.get("message") or response.reason or "refused",
        float(retry_after) if retry_after.isdecimal() else None,
    )

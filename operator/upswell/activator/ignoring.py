"""The requests that are neither held nor counted, what they are told when no pod can answer, and those refused."""

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from upswell.link.messages import Route

SCRAPE_HEADER = b"x-prometheus-scrape-timeout-seconds"
PLAIN_TEXT = b"text/plain; charset=utf-8"
_PATH = re.compile(rb"(?:[A-Za-z][A-Za-z0-9+.-]*://[^/?#]*)?([^?#]*)")
_PARAMETERS = re.compile(rb";[^/]*")


class Page(NamedTuple):
    """The content of a reply that the activator gives itself."""

    content_type: bytes
    body: bytes


OK_PAGE = Page(PLAIN_TEXT, b"ok\n")
EMPTY_METRICS = Page(b"text/plain; version=0.0.4; charset=utf-8", b"")
"""Prometheus 3 fails a scrape whose content type it does not know."""


class Ignored:
    """A route's health checks, uptime monitors and scrapes, and the paths of its hooks."""

    def __init__(self, route: Route) -> None:
        self._paths = frozenset(path.encode() for path in route.ignore_paths)
        self._scrape_paths = frozenset(path.encode().partition(b"?")[0] for path in route.scrape_paths)
        self._agents = tuple(agent.encode().lower() for agent in route.ignore_user_agents)
        self._blocked = frozenset(_normalized(path.encode()) for path in route.blocked_paths)
        is_any = self._paths or self._agents or self._blocked
        self.starts = (b"",) if is_any else tuple(b"GET " + path for path in self._scrape_paths)
        """An HTTP/1 request that starts with none of these, and lacks the `SCRAPE_HEADER`, need not be looked at."""

    def is_blocked(self, target: bytes) -> bool:
        return bool(self._blocked) and _normalized(target) in self._blocked

    def page_for(self, method: bytes, target: bytes, header: Callable[[bytes], bytes | None]) -> Page | None:
        """None for a request that counts. `header` gives a value by its name in lower case."""
        path, _, query = target.partition(b"?")
        if method == b"GET" and self._is_scrape(path, query, header):
            return EMPTY_METRICS
        if path in self._paths:
            return OK_PAGE
        agent = (header(b"user-agent") or b"").lower() if self._agents else b""
        return OK_PAGE if any(text in agent for text in self._agents) else None

    def _is_scrape(self, path: bytes, query: bytes, header: Callable[[bytes], bytes | None]) -> bool:
        if query.startswith(b"target=") or b"&target=" in query:
            return False  # An exporter is being asked to look at something else, which is its work.
        if header(SCRAPE_HEADER) is not None:
            return True
        if path not in self._scrape_paths:
            return False
        accepted = (header(b"accept") or b"").lower()
        return b"text/html" not in accepted and b"application/json" not in accepted  # An app's own page of that name.


def _normalized(target: bytes) -> bytes:
    """The same for all spellings that some server takes for one path."""
    match = _PATH.match(target)
    path = unquote_to_bytes(match[1] if match else target).replace(b"\\", b"/")
    return posixpath.normpath(b"/" + _PARAMETERS.sub(b"", path).lstrip(b"/")).lower().rstrip()

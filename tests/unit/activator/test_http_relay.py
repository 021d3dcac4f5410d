"""The HTTP relay, in memory."""

import itertools
import re
from time import monotonic

import httptools
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.proxying.bad_requests import BAD_REQUESTS, CHUNKED, GET, POST
from support.proxying.wiring import client_of, pooled_connection, throttler_for, wired
from upswell.activator.budgets import Budget
from upswell.activator.connection import STALLED_SECONDS
from upswell.activator.http1.client import DRAIN_IDLE_SECONDS, HEAD_SECONDS, IDLE_SECONDS

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


pytestmark = pytest.mark.usefixtures("no_event_loop")

LOOKALIKES = [b"\r", b"\n", b"\r\n\r\n", b"0\r\n\r\n", b"a", b"\x00", GET + b"\r\n", OK]
payloads = st.lists(st.sampled_from(LOOKALIKES), max_size=5).map(b"".join)
headers = st.lists(st.sampled_from([b"Accept: */*\r\n", b"X-Content-Length: 9\r\n", b"x:\r\n", b"Y: \xe9\r\n"]))
sizes = st.lists(st.integers(1, 8) | st.integers(1, 300), min_size=1, max_size=8)


@st.composite
def framed_bodies(draw):
    """From the framing header to the message's last byte."""
    if draw(st.booleans()):
        payload = draw(payloads)
        return b"Content-Length: %d\r\n\r\n%b" % (len(payload), payload)
    extensions = st.sampled_from([b"", b";a", b";a=b", b';a="b;\\"c"'])
    chunks = [b"%X%b\r\n%b\r\n" % (len(p), draw(extensions), p) for p in draw(st.lists(payloads.filter(bool)))]
    return b"transfer-encoding: Chunked\r\n\r\n%b0\r\n%b\r\n" % (b"".join(chunks), b"".join(draw(headers)))


@st.composite
def exchanges(draw):
    method = draw(st.sampled_from([b"GET", b"HEAD", b"POST", b"LIST", b"VERSION-CONTROL"]))
    request = b"%b /caf\xc3\xa9?q HTTP/1.1\r\nHost: a\r\n%b" % (method, b"".join(draw(headers)))
    request += draw(framed_bodies()) if method not in (b"GET", b"HEAD") else b"\r\n"
    status = draw(st.sampled_from([200, 204, 304, 404]))
    reply, body = b"HTTP/1.1 %d Why\r\n%b" % (status, b"".join(draw(headers))), draw(framed_bodies())
    reply += body[: body.index(b"\r\n\r\n") + 4] if method == b"HEAD" or status in (204, 304) else body
    return request, draw(st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"])) + reply


def answer(pod, reply):
    assert pod.transport.written
    pod.data_received(reply)


def split(data, lengths):
    for length in itertools.cycle(lengths):
        if not data:
            return
        yield data[:length]
        data = data[length:]


@settings(max_examples=150)
@given(st.lists(exchanges(), min_size=1, max_size=4), sizes, sizes, st.randoms(use_true_random=True))
def test_however_the_streams_are_split_each_side_gets_the_other_sides_bytes(conversation, up, down, random):
    client, pod = wired()
    requests = list(split(b"".join(request for request, _ in conversation), up))
    asked = b""
    for request, reply in conversation:
        asked += request
        while len(pod.transport.written) < len(asked):
            client.data_received(requests.pop(0))
        for piece in split(reply, down):
            while requests and random.random() < 0.3:
                client.data_received(requests.pop(0))
            assert pod.transport.written == asked, "a pipelined request must wait for the reply before it"
            pod.data_received(piece)
    assert client.transport.written == b"".join(reply for _, reply in conversation)
    assert not any((client.transport.ended, client.transport.closed, pod.transport.closed))
    throttler = client.throttler
    assert (throttler.stats.arrivals, throttler.stats.count, throttler.per_pod()) == (len(conversation), 0, {})
    assert throttler.memory.used == 0


class ReferenceParser:
    def __init__(self, data):
        self.begun = self.complete = 0
        httptools.HttpRequestParser(self).feed_data(re.sub(rb"^\w+ ", b"POST ", data))  # It knows few methods.

    def on_message_begin(self):
        self.begun += 1

    def on_message_complete(self):
        self.complete += 1


@settings(max_examples=300)
@given(framed_bodies(), st.data(), sizes)
def test_a_damaged_request_is_refused_or_reaches_the_pod_as_at_most_one(body, data, lengths):
    request = bytearray(POST + body)
    at = data.draw(st.integers(0, len(request)))
    request[at : at + data.draw(st.integers(0, 2))] = data.draw(st.sampled_from([b"", b" ", b"\t", b"1", *LOOKALIKES]))
    verdicts = []
    for pieces in [bytes(request)], split(bytes(request), lengths):
        client, pod = wired()
        for piece in pieces:
            client.data_received(piece)
        seen = ReferenceParser(pod.transport.written)
        assert seen.begun <= 1
        assert not (seen.complete and client.transport.written)
        verdicts.append((client.transport.written[:12], seen.complete))
    assert verdicts[0] == verdicts[1]


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_refused_however_it_is_split(case):
    status, request = BAD_REQUESTS[case]
    for length in (1, 7, len(request)) if len(request) < 1000 else (999, len(request)):
        client, pod = wired()
        for piece in split(request, [length]):
            client.data_received(piece)
        assert client.transport.written.startswith(b"HTTP/1.1 %d " % status)
        assert client.transport.written.count(b"\r\nConnection: close\r\n") == 1
        assert client.transport.ended
        assert ReferenceParser(pod.transport.written).complete == 0
        assert pod.transport.closed or not pod.transport.written
        assert (client.throttler.stats.count, client.throttler.memory.used) == (0, 0)


@pytest.mark.parametrize("length", [1000, 2**17])
@pytest.mark.parametrize(("size", "relayed"), [(65_536, True), (65_537, False)])
def test_the_limit_on_a_head_is_exact(size, relayed, length):
    client, pod = wired()
    request = (GET + b"X: ").ljust(size - 4, b"a") + b"\r\n\r\n"
    for piece in split(request, [length]):
        client.data_received(piece)
    assert (pod.transport.written == request) is relayed
    assert client.transport.written.startswith(b"HTTP/1.1 431") is not relayed


def test_hop_by_hop_headers_stop_here():
    client, pod = wired()
    client.data_received(GET + b"Connection: Keep-Alive, X-Hop\r\nx-hop: 1\r\nUpgrade: a\r\nX-End: 2\r\n\r\n")
    answer(pod, b"HTTP/1.1 204 No\r\nKeep-Alive: timeout=5\r\nConnection: close\r\nX-End: 3\r\n\r\n")
    assert pod.transport.written == GET + b"X-End: 2\r\n\r\n"
    assert client.transport.written == b"HTTP/1.1 204 No\r\nX-End: 3\r\n\r\n"
    assert (pod.transport.closed, client.transport.ended) == (True, False)


def test_a_client_that_closes_does_not_cost_the_pods_connection():
    client, pod = wired()
    client.data_received(GET + b"Connection: close\r\n\r\n" + GET + b"\r\n")
    answer(pod, OK)
    assert pod.transport.written == GET + b"\r\n"
    assert b"\r\nConnection: close\r\n" in client.transport.written
    assert (pod.transport.closed, client.transport.ended) == (False, True)


def test_http_1_0_is_passed_on_and_ends_both_connections():
    client, pod = wired()
    client.data_received(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    answer(pod, OK)
    assert pod.transport.written == b"GET / HTTP/1.0\r\n\r\n"
    assert (pod.transport.closed, client.transport.ended) == (True, True)


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 200 OK\r\nX: a\rContent-Length: 1\r\n\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n",
        b"HTTP/1.1 099 Low\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"a" * 66_000,
    ],
    ids=lambda reply: repr(reply[:70]),
)
def test_a_reply_that_cannot_be_relayed_becomes_502(reply):
    client, pod = wired()
    client.data_received(GET + b"\r\n")
    answer(pod, reply)
    assert client.transport.written.startswith(b"HTTP/1.1 502 ")
    assert (pod.transport.closed, client.throttler.per_pod()) == (True, {})


def test_bytes_past_a_reply_reach_no_client():
    client, pod = wired()
    client.data_received(GET + b"\r\n")
    answer(pod, OK + OK)
    assert (client.transport.written, pod.transport.closed) == (OK, True)


def test_a_reply_before_the_request_went_out_ends_the_pods_connection():
    client, pod = wired()
    client.data_received(GET + b"\r\n")
    pod.data_received(OK)
    assert (pod.transport.written, pod.transport.closed, client.transport.written) == (b"", True, b"")
    assert client.pod.transport.written == GET + b"\r\n"


def test_a_reply_before_the_end_of_the_request_ends_both_connections():
    client, pod = wired()
    client.data_received(CHUNKED + b"1\r\na\r\n")
    answer(pod, OK)
    client.data_received(GET + b"\r\n")
    assert pod.transport.written == CHUNKED + b"1\r\na\r\n"
    assert (pod.transport.closed, client.transport.ended) == (True, True)


def test_bytes_sent_ahead_of_an_upgrade_wait_for_the_pods_consent():
    upgrade = GET + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    client, pod = wired()
    client.data_received(upgrade + b"early")
    assert pod.transport.written == upgrade
    answer(pod, b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello")
    client.data_received(b" late")
    assert pod.transport.written == upgrade + b"early late"
    assert client.transport.written.endswith(b"Upgrade: websocket\r\n\r\nhello")


def test_a_declined_upgrade_opens_no_tunnel():
    client, pod = wired()
    client.data_received(GET + b"Connection: Upgrade\r\nUpgrade: a\r\n\r\n\x00not HTTP")
    answer(pod, OK)
    assert client.transport.written.startswith(OK + b"HTTP/1.1 400 ")
    assert b"not HTTP" not in pod.transport.written


def test_an_offer_of_h2c_is_not_passed_on():
    client, pod = wired()
    client.data_received(GET + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n")
    assert pod.transport.written == GET + b"\r\n"


def test_bodies_that_follow_many_held_heads_stay_within_the_budget():
    memory = Budget(4_000_000)
    throttler = throttler_for(memory=memory)
    clients = [client_of(throttler) for _ in range(200)]
    for client in clients:
        client.data_received(POST + b"Content-Length: 1000000\r\n\r\n")
    for client in clients:
        if not client.transport.paused:
            client.data_received(bytes(256_000))
    assert (throttler.held, throttler.memory.used < 2_000_000) == (200, True)


def test_pipelined_bytes_stay_within_the_budget():
    throttler = throttler_for(memory=Budget(4_000_000))
    clients = [client_of(throttler) for _ in range(200)]
    for data in GET + b"\r\n", (GET + b"\r\n") * 9000:
        for client in clients:
            client.data_received(data)
    assert (throttler.held, throttler.memory.used < 3_000_000) == (200, True)


def test_the_large_heads_of_running_requests_stay_within_the_budget():
    throttler = throttler_for("a", memory=Budget(3_000_000))
    clients = [client_of(throttler) for _ in range(100)]
    for client in clients:
        client.data_received(GET + b"X: " + b"a" * 50_000 + b"\r\n\r\n")
    assert (throttler.stats.count, throttler.stats.outcomes) == (40, {"queue_full": 60})
    for client in clients[:40]:
        answer(client.pod, OK)
    assert throttler.memory.used == 0


def downloading(throttler, count):
    """Clients whose replies have begun to pile up."""
    clients = [client_of(throttler) for _ in range(count)]
    for client in clients:
        client.data_received(GET + b"\r\n")
        answer(client.pod, b"HTTP/1.1 200 OK\r\nContent-Length: 9000000\r\n\r\n")
        assert client.transport.written
    for client in clients:
        client.transport.buffered = 100_000
        client.pause_writing()
    return clients


@pytest.mark.parametrize(("budget", "closed"), [(2**30, [False] * 3), (400_000, [False, True, False])])
def test_only_a_route_without_memory_cuts_off_clients_that_read_nothing_and_no_more_than_it_must(budget, closed):
    throttler = throttler_for("a", memory=Budget(budget))
    reading, *_ = clients = downloading(throttler, 3)
    for later in 0, STALLED_SECONDS + 1:
        reading.resume_writing()
        reading.pause_writing()
        for client in clients:
            client.sweep(monotonic() + later)
    assert [client.transport.closed for client in clients] == closed


def test_far_past_its_share_a_route_buffers_no_more():
    throttler = throttler_for("a", memory=Budget(1_000_000))
    client, *_ = downloading(throttler, 9)
    written = client.transport.written
    client.pod.data_received(bytes(100_000))
    assert (client.transport.written, client.transport.closed) == (written, True)
    assert throttler.stats.outcomes == {"out_of_memory": 1}


@pytest.mark.parametrize("state", ["idle", "held", "running"])
def test_a_dismissed_client_finishes_only_what_a_pod_has(state):
    client = client_of(throttler_for("a") if state == "running" else throttler_for())
    client.data_received(b"" if state == "idle" else (GET + b"\r\n") * 2)
    client.dismiss()
    if state == "running":
        answer(client.pod, OK)
    assert (client.transport.written.count(b" 200 "), client.throttler.stats.count) == (state == "running", 0)
    assert client.transport.ended or client.transport.closed


def test_a_route_that_uses_nothing_is_served_though_the_budget_is_spent():
    memory = Budget(4_000_000)
    memory.free = -1
    throttler = throttler_for(memory=memory)
    client_of(throttler).data_received(GET + b"\r\n")
    assert throttler.held == 1


def test_thousands_of_pipelined_requests_for_an_ignored_path_need_no_recursion():
    client = client_of(throttler_for(ignore_paths=("/",)))
    client.data_received((GET + b"\r\n") * 2000)
    assert client.transport.written.count(b"HTTP/1.1 200 ") == 2000


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ("User-Agent: uptime-check", True),
        ("user-AGENT:\tMy UPTIME-CHECKER/1.0 ", True),
        ("User-Agent: curl\r\nUser-Agent: uptime-check", True),
        ("User-Agent: PROBE (a.b)", True),
        ("User-Agent: \udcff uptime-check", True),
        ("User-Agent: probe (axb)", False),
        ("User-Agent: uptime-\r\nUser-Agent: check", False),
        ("User-Agent: curl\r\nReferer: uptime-check", False),
        ("X-User-Agent: uptime-check", False),
        ("User-Agent:", False),
    ],
    ids=ascii,
)
def test_a_user_agent_is_ignored_if_it_contains_a_listed_text_in_any_case(fields, ignored):
    client = client_of(throttler_for(ignore_user_agents=("Uptime-Check", "probe (a.b)"), ignore_paths=("/health",)))
    client.data_received(GET + fields.encode(errors="surrogateescape") + b"\r\n\r\n")
    assert (client.transport.written.startswith(b"HTTP/1.1 200 "), client.throttler.held) == (ignored, not ignored)


def test_a_client_that_sends_and_never_reads_is_paused():
    client = client_of(throttler_for(ignore_paths=("/",)))
    client.pause_writing()
    client.data_received((GET + b"\r\n") * 3000)
    assert (client.transport.written, client.transport.paused) == (b"", True)


@pytest.mark.parametrize("earlier_requests", [0, 1])
def test_trickling_headers_does_not_put_off_the_deadline(earlier_requests, monkeypatch):
    client, pod = wired()
    for _ in range(earlier_requests):
        client.data_received(GET + b"\r\n")
        answer(pod, OK)
    client.data_received(GET)
    later = monotonic() + HEAD_SECONDS + 1
    monkeypatch.setattr("upswell.activator.http1.client.monotonic", lambda: later)
    client.data_received(b"X: a\r\n")
    client.sweep(later)
    assert client.transport.written.removeprefix(OK).startswith(b"HTTP/1.1 408 ")
    client.sweep(later + 6)
    assert client.transport.closed


def test_only_connections_with_no_request_are_closed_by_time():
    throttler = throttler_for("a")
    silent, idle, running = client_of(throttler), client_of(throttler), client_of(throttler)
    pod = pooled_connection(throttler)
    idle.data_received(GET + b"\r\n")
    answer(pod, OK)
    running.data_received(GET + b"\r\n")
    for later, closed in (HEAD_SECONDS + 1, [False, False, False]), (IDLE_SECONDS + 1, [True, True, False]):
        for client in silent, idle, running:
            client.sweep(monotonic() + later)
        assert [client.transport.closed for client in (silent, idle, running)] == closed


def test_out_of_the_path_an_idle_connection_first_gets_a_chance_to_be_told():
    client, pod = wired()
    client.data_received(GET + b"\r\n")
    answer(pod, OK)
    left = client.throttler.leaving_since = monotonic() + 60
    client.sweep(left + DRAIN_IDLE_SECONDS / 2)
    assert not client.transport.closed
    client.sweep(left + DRAIN_IDLE_SECONDS * 2)
    assert client.transport.closed


def test_one_routes_bodies_leave_memory_for_another():
    memory = Budget(3_000_000)
    greedy, modest = throttler_for(memory=memory), throttler_for(memory=memory)
    clients = [client_of(greedy) for _ in range(50)]
    for client in clients:
        client.data_received(POST + b"Content-Length: 1000000\r\n\r\n" + b"a" * 100_000)
    assert greedy.held == 20
    assert clients[19].transport.paused
    assert clients[20].transport.written.startswith(b"HTTP/1.1 503 ")
    client_of(modest).data_received(GET + b"\r\n")
    assert modest.held == 1
    for client in clients:
        client.connection_lost(None)
    assert (greedy.held, greedy.memory.used, greedy.sockets.used) == (0, 0, 0)


def test_one_routes_connections_leave_sockets_for_another():
    files = Budget(90)
    greedy, modest = throttler_for(files=files), throttler_for(files=files)
    for _ in range(200):
        if (client := client_of(greedy)).transport.closed:
            assert b"\r\nRetry-After: 1\r\n" in client.transport.written
            client.connection_lost(None)
    assert len(greedy.connections) == 59
    assert not client_of(modest).transport.closed


@pytest.mark.parametrize(("seconds", "early"), [(1, b""), (3, b"H"), (1000, b"HTTP/1.1 ")])
def test_a_client_that_half_closes_is_sent_the_start_of_its_reply_only_if_that_is_slow(seconds, early, monkeypatch):
    now = monotonic()
    for module in "exchange", "http1.client":
        monkeypatch.setattr(f"upswell.activator.{module}.monotonic", lambda: now)
    client, pod = wired()
    client.data_received(GET + b"\r\n")
    client.transport.getsockopt = lambda *_: b"\x08"  # CLOSE_WAIT.
    client.eof_received()
    for second in range(seconds + 1):
        client.sweep(now + second)
    assert client.transport.written == early
    answer(pod, OK)
    assert (client.transport.written, client.transport.closed) == (OK, True)

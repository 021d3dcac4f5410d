"""What a metric's name tells: its other spellings, its unit, and whether it counts requests."""

import functools
import itertools
import re
from collections.abc import Sequence

from upswell.api.engines import PREFIXES, engine_with_prefix, request_gauges, unprefixed
from upswell.api.metric import MetricSelector

_CACHE = ("kv_cache_usage_perc", "gpu_cache_usage_perc", "token_usage")
_XLLM_CACHE = "kv_cache_utilization"
"""xLLM has no prefix. TensorRT-LLM has the same name, with one."""

# One meaning per row, across renames and engines. A page may hold several of a row: only one is read.
_SYNONYMS = (
    ("num_requests_running", "num_running_reqs"),
    ("num_requests_waiting", "num_queue_reqs"),
    ("num_requests_swapped", "num_retracted_reqs"),
    ("request_success", "num_requests"),
    (*_CACHE, _XLLM_CACHE),
    ("prefix_cache_queries", "gpu_prefix_cache_queries"),
    ("prefix_cache_hits", "gpu_prefix_cache_hits"),
    ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    ("avg_generation_throughput_toks_per_s", "gen_throughput"),
)

_FRACTIONS = (*_CACHE, _XLLM_CACHE, "cpu_cache_usage_perc", "nv_gpu_utilization", "nv_cpu_utilization")
_FRACTION_SUFFIXES = ("_ratio", "_fraction", "_hit_rate")
_PERCENT_SUFFIXES = ("_perc", "_percent", "_percentage", "_utilization", "_utilisation")

_REQUEST_GAUGES = frozenset(gauge.name for _, _, gauge in request_gauges())
_RUNNING = re.compile(
    r"in_?flight|in_?progress|(active|running|ongoing|processing|concurrent|current)_(http_)?(requests|reqs)|"
    r"(requests?|reqs)_(active|running|ongoing|processing|concurrency)"
)
_WAITING = re.compile(r"(waiting|queued?|pending)_(requests|reqs)|requests_(waiting|queued|pending)")
_NOT_A_COUNT = re.compile(
    r"(^|[_:])(max|maximum|limit|target|capacity|allowed|threshold|config|peak)(_|$)|"
    r"_(total|created|info|bytes|seconds|milliseconds|ms)$"
)
# Go's promhttp_metric_handler counts scrapes alone, and nodejs_active_requests those of the event loop to the system.
# A client's long poll is in flight for ever.
_NOT_SERVED = re.compile(
    r"(^|_)(promhttp|nodejs|jvm|system_net|kafka|(http|grpc|rest|rpc)_client)_|^(go|process)_|outbound|outgoing|upstream"
)
_REQUEST_COUNTER = re.compile(r"requests?_total$|request(s|_duration)_seconds_count$")


@functools.lru_cache(maxsize=1024)
def spellings(name: str) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The names to look for, best first, grouped under a stem that all of a group contain."""
    bare = unprefixed(name)
    stem = bare.removesuffix("_total")
    groups = [(name, (name, f"{name}_total")), (bare, _prefixed(bare, ("", *PREFIXES)))]
    synonyms = next((row for row in _SYNONYMS if stem in row), ())
    # Without a prefix, a synonym such as token_usage could be any program's metric.
    others = (other for other in synonyms if other != stem)
    groups += [(other, _prefixed(other, ("", *PREFIXES) if other == _XLLM_CACHE else PREFIXES)) for other in others]
    return tuple(groups)


def _prefixed(name: str, prefixes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{prefix}{name}{suffix}" for prefix in prefixes for suffix in ("", "_total"))


def is_known_fraction(name: str) -> bool:
    return unprefixed(name) in _FRACTIONS


def runs_from_zero_to_one(name: str) -> bool:
    """As far as the name tells."""
    return is_known_fraction(name) or name.endswith(_FRACTION_SUFFIXES)


def is_ratio(name: str) -> bool:
    """Several series of a ratio average; all others add up."""
    return runs_from_zero_to_one(name) or name.endswith(_PERCENT_SUFFIXES)


def is_long_task_timer(name: str) -> bool:
    """Micrometer writes its unfinished tasks as the parts of a summary, though they rise and fall."""
    return name.endswith(("_active_seconds_count", "_active_seconds_sum", "_active_seconds_active_count"))


@functools.lru_cache(maxsize=1024)
def freezes_when_idle(name: str) -> bool:
    """SGLang updates this gauge only while it generates, so an idle server shows its last busy value."""
    return unprefixed(name) == "gen_throughput" and engine_with_prefix(name) is not None


@functools.lru_cache(maxsize=1024)
def counts_requests(name: str) -> bool:
    """Whether a gauge counts unfinished requests, so that those an activator holds belong in it."""
    if is_engines_gauge(name):
        return True
    return bool(_RUNNING.search(name) or _WAITING.search(name) or "concurren" in name) and _is_a_count(name)


def is_engines_gauge(name: str) -> bool:
    return unprefixed(name) in _REQUEST_GAUGES


@functools.lru_cache(maxsize=1024)
def shows_running_work(name: str) -> bool:
    """Whether a gauge that no engine claims is named like a count of what the server is working on."""
    return bool(_RUNNING.search(name)) and _is_a_count(name) and not _NOT_SERVED.search(name)


@functools.lru_cache(maxsize=1024)
def is_request_counter(name: str) -> bool:
    return bool(_REQUEST_COUNTER.search(name)) and not _NOT_SERVED.search(name)


def _is_a_count(name: str) -> bool:
    return not (is_ratio(name) or _NOT_A_COUNT.search(name))


def why_not_addable(terms: Sequence[MetricSelector], *, are_gauges: bool) -> str | None:
    """Why these metrics make no sum, as far as their names tell."""
    for term in terms:
        if not are_gauges and term.name.endswith("_total"):
            return f"{term.name} is named like a counter, and only gauges can be added; if it is one, set readAs: gauge"
    for first, second in itertools.combinations(terms, 2):
        if _unit(first.name) != _unit(second.name):
            units = " and ".join(f"{term.name} is {_unit(term.name)}" for term in (first, second))
            return f"{units}, so they cannot be added"
        if first.matchers == second.matchers and _meaning(first.name) == _meaning(second.name):
            return f"{first} and {second} are the same metric; remove one"
    return None


def _unit(name: str) -> str:
    if is_ratio(name):
        return "a ratio"
    return next((f"in {unit}" for unit in ("seconds", "bytes") if name.endswith(f"_{unit}")), "a count")


def _meaning(name: str) -> str:
    bare = unprefixed(name)
    return next((row[0] for row in _SYNONYMS if bare in row), bare)

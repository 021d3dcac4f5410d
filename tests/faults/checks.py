"""What must hold through every fault. Each check takes a piece of history, and yields what it violates."""

from collections import Counter
from dataclasses import dataclass, fields, replace

from upswell.api.autoscaler import KIND
from upswell.cache.slices import is_ours
from upswell.sources.standby_mark import ANNOTATION

GPU = "example.com/gpu"
RESUME_SECONDS = 30
FULL_CPU = "500m"
"""What the pods of the target with standby request."""
_QUESTIONS = {"selfsubjectaccessreviews", "tokenreviews"}
"""They are sent as writes, and change nothing."""
_OF_THE_LEADER = {"pods/binding", "pods/status", "pods/eviction"}


@dataclass(frozen=True)
class AllowedCounts:
    """What an autoscaler may write."""

    least: int
    most: int
    needed: int = 0
    """What its load calls for, if that never falls. Only missing data could then lead to a lower count."""


@dataclass(frozen=True)
class Usage:
    """Of one operator, and of both activators together."""

    memory_mb: float
    memory_blocks: int
    """What Python has in use. Unlike resident memory, it leaves out the gaps between live objects."""
    tasks: int
    api_sockets: int
    other_files: int
    """Every other descriptor, since a socket that was shut down but never closed is no connection."""
    series: int
    activator_memory_mb: float
    activator_memory_blocks: int
    """They grow slowly without a leak: Python caches up to 4,096 attribute names, and a freed port rests 10 minutes."""
    activator_files: int
    activator_series: int

    @classmethod
    def across(cls, pick, usages):
        return cls(*(pick(getattr(usage, field.name) for usage in usages) for field in fields(cls)))


SLACK = Usage(
    memory_mb=10,
    memory_blocks=10_000,
    tasks=0,
    api_sockets=20,
    other_files=5,
    series=0,
    activator_memory_mb=5,
    activator_memory_blocks=10_000,
    activator_files=2,
    activator_series=0,
)
"""Over a process that has done nothing yet. Caches fill, and the allocator keeps some of what a burst took."""
WARM_SLACK = replace(SLACK, memory_mb=5, memory_blocks=2_000, activator_memory_mb=2)
"""Over the same process after its first spell of faults. A small leak shows in blocks: megabytes follow bursts."""


def counts(scalings, allowed_counts):
    for call in scalings:
        name, count = call.body["metadata"]["name"], call.body["spec"].get("replicas", 0)
        if (allowed := allowed_counts.get(name)) is None:
            yield f"{name} was scaled, though nobody had asked for it"
        elif not allowed.least <= count <= allowed.most:
            yield f"{name} was scaled to {count}, outside {allowed.least} to {allowed.most}"
        elif count < allowed.needed:
            yield f"{name} fell to {count}, though its load called for {allowed.needed}"


def writers(writes):
    """Every write, even a refused one, must come from a replica whose own Lease stands.

    A binding must come from the leader. For any other object there must be one shard whose holder sent all of its
    writes. Which shard that is, is left open, so that this rests on nothing of the operator's but its Leases.
    """
    holders, credentials, possible = {}, {}, {}
    for call in sorted(writes, key=lambda call: call.time):
        if call.resource == "leases" and 200 <= call.status < 300:
            holders[call.name] = holder = call.body["spec"].get("holderIdentity")
            if holder and "-replica-" in call.name:
                credentials[holder] = call.credential
        if call.resource in ("leases", *_QUESTIONS):
            continue
        living = {holder for name, holder in holders.items() if "-replica-" in name}
        own = {
            name for name, holder in holders.items() if holder in living and credentials.get(holder) == call.credential
        }
        sent = f"{call.credential} sent {call.verb} {call.resource} {call.name} at {call.time:.3f}"
        if not own:
            yield f"{sent}, without a Lease"
        elif call.resource in _OF_THE_LEADER:
            if "upswell" not in own:
                yield f"{sent}, while {credentials.get(holders['upswell'])} led"
        elif call.resource != "events" and call.verb != "delete":  # Leftovers belong to no target's shard.
            key, shards = (
                (call.namespace, call.resource.partition("/")[0], call.name),
                {it for it in own if "-shard-" in it},
            )
            possible[key] = possible.get(key, shards) & shards
            if not possible[key]:
                del possible[key]
                yield f"{sent}, without the shard of its earlier writes"


def room(pods, gpus_per_node):
    """`pods` must be one consistent list. A pod that is being deleted still has its devices."""
    taken = Counter()
    for pod in pods:
        if (node := pod["spec"].get("nodeName")) and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            taken[node] += sum(int(it["resources"].get("limits", {}).get(GPU, 0)) for it in pod["spec"]["containers"])
    for node, gpus in taken.items():
        if gpus > gpus_per_node:
            yield f"{node} has {gpus_per_node} GPUs, and pods that take {gpus}"


def is_first_pod(pod):
    return any(owner["kind"] == KIND for owner in pod["metadata"].get("ownerReferences", ()))


def has_mark(pod):
    return ANNOTATION in pod["metadata"].get("annotations", ())


def is_whole(pod):
    return not has_mark(pod) and pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == FULL_CPU


def standby(answers):
    """A request may be held for as long as a fault lasts, but it must not get to a suspended engine."""
    if answers["500"]:
        yield f"{answers['500']} requests got to an engine that was suspended"
    if not answers["200"]:
        yield "no target on standby answered a request"


def leftovers(pods, slices):
    """For when no activation remains."""
    for pod in filter(is_first_pod, pods):
        yield f"the pod {pod['metadata']['name']} is left behind"
    for body in filter(is_ours, slices):
        yield f"the EndpointSlice {body['metadata']['name']} is left behind"


def resumption(after, delays):
    """`delays` has the seconds from the faults' end to each sign of life, or None if it never came."""
    for sign, seconds in delays.items():
        if seconds is None or seconds > RESUME_SECONDS:
            yield f"after {after}, {sign} " + ("never came" if seconds is None else f"took {seconds:.1f} s")


def leaks(rests, usage):
    """`rests` are the usage at the start, and after each earlier spell."""
    for baseline, slacks in zip(rests, (SLACK, WARM_SLACK), strict=False):
        for field in fields(Usage):
            before, after, slack = (getattr(it, field.name) for it in (baseline, usage, slacks))
            if after > before + slack:
                yield f"{field.name} went from {before:g} to {after:g}, and stayed there"


def activity(writes, answers):
    """Of one spell. The other checks would all pass on an operator that did nothing."""
    if not answers:
        yield "no sleeping service answered a request"
    done = {(call.verb, call.resource) for call in writes if 200 <= call.status < 300}
    for verb, resource in (
        ("update", "deployments/scale"),
        ("create", "pods/binding"),
        ("create", "pods"),
        ("patch", "endpointslices"),
        ("delete", "endpointslices"),
    ):
        if (verb, resource) not in done:
            yield f"no operator ever did {verb} {resource}"


def mishaps(name, log):
    for sign in "Traceback", "Task was destroyed":
        if (start := log.find(sign)) >= 0:
            yield f"{name} logged: {log[start : start + 3000]}"

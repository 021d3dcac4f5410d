"""Which Services and revisions need a route, and what is to be done with each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from upswell.api.activation import Activation
from upswell.api.revision_set import SET_LABEL, SetPort
from upswell.api.target import TargetRef
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.revision_sets import RevisionSet
from upswell.cache.services import Key, ServiceCache
from upswell.kube.client import KubeClient, KubeError
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import AUTOSCALERS, REVISION_SETS, SERVICES
from upswell.revisions.ports import ANNOTATION as PORTS_ANNOTATION
from upswell.revisions.ports import kept_ports, ports_of_revision


@dataclass(frozen=True, slots=True)
class ServiceConfig:
    """What is to be done with one Service, or with one revision that has none of its own."""

    autoscaler_uid: str
    """For a RevisionSet's Service, that of the RevisionSet."""
    target: TargetRef
    """For a RevisionSet's Service, that of its busiest revision, to which it leads once it is released."""
    activation: Activation
    autoscaler: Autoscaler | None = None
    """None if it is invalid or gone. The Service still has its route, and a request still wakes it."""
    is_wanted: bool = True
    """If not, the Service is released."""
    split: tuple[tuple[Key, int], ...] | None = None
    """For a RevisionSet's Service, the revisions that get its requests."""
    revisions: tuple[Key, ...] = ()
    """For a RevisionSet's Service, all the revisions."""
    revision: str = ""
    parents: tuple[Key, ...] = ()
    """For a revision, its name and its RevisionSet's Services."""
    is_of_a_set: bool = False
    """It is a RevisionSet's Service, or was one until it began to be released."""
    ports: tuple[SetPort, ...] | None = None
    """For a revision with no Service of its own, those of its RevisionSet's spec."""
    needs_cache_check: bool = False
    """It is released, or leaves out a revision, for lack of something that a watch might have yet to show."""


def revision_key(namespace: str, service: str, revision: str) -> Key:
    """No Service has a slash in its name."""
    return namespace, f"{service}/{revision}"


def assign(
    caches: Caches, services: ServiceCache, known: Mapping[Key, ServiceConfig], is_staying: Callable[[str], bool]
) -> dict[Key, ServiceConfig]:
    """Each Service goes to its RevisionSet, or to the oldest autoscaler that wants it. The others are released."""
    cache, sets = caches.autoscalers, caches.revision_sets
    staying = (it for it in cache if is_staying(it.identity.namespace))
    living = {it.identity.uid: it for it in staying if cache.exists(it) and not it.deleting}
    stored = services.our_slices().items()
    configs = {key: ServiceConfig(it.autoscaler_uid, it.target, Activation(service=key[1])) for key, it in stored}
    for key, config in known.items():
        # A Service that was deleted with its tag or its RevisionSet must not wake a revision on its way out.
        if config.ports is None and (key in services.services or not config.is_of_a_set):
            configs[key] = config
    for key, config in configs.items():
        is_wanted = _may_want(living.get(config.autoscaler_uid), key[1])
        is_of_a_set = config.is_of_a_set or sets.is_controlled(SERVICES, *key)
        configs[key] = ServiceConfig(
            config.autoscaler_uid,
            config.target,
            config.activation,
            is_wanted=is_wanted,
            is_of_a_set=is_of_a_set,
            needs_cache_check=not is_wanted and is_staying(key[0]),
        )
    wanting = [(it, spec, spec.activation) for it in living.values() if (spec := it.parsed.spec) and spec.activation]
    acting = {it.autoscaler_uid for _, it in stored}

    def rank(autoscaler: Autoscaler) -> tuple[bool, str, bool, str]:
        """Creation times have whole seconds, and every replica must break a tie in the same way."""
        _, name, uid = autoscaler.identity
        return cache.older_rival(autoscaler) is not None, autoscaler.created, uid not in acting, name

    wanting.sort(key=lambda entry: rank(entry[0]), reverse=True)
    borrowers: dict[Key, list[Autoscaler]] = {}
    for autoscaler, spec, activation in wanting:
        key = autoscaler.identity.namespace, activation.service
        owner = living.get(configs[key].autoscaler_uid) if key in configs else None
        if SET_LABEL in autoscaler.labels or sets.is_controlled(SERVICES, *key):
            borrowers.setdefault(key, []).append(autoscaler)
        # An older autoscaler does not lose its Service to another by turning invalid.
        elif not (owner and owner.parsed.spec is None and owner.created <= autoscaler.created):
            configs[key] = ServiceConfig(autoscaler.identity.uid, spec.scale_target_ref, activation, autoscaler)
    if revision_sets := [it for it in sets if is_staying(it.identity.namespace) and not it.deleting]:
        by_name = {it.identity[:2]: it for it in living.values() if not it.is_aibrix}
        own_service = {config.autoscaler_uid: key for key, config in configs.items() if config.is_wanted}
        for revision_set in revision_sets:
            namespace, name, _ = revision_set.identity
            listed = (by_name.get((namespace, it)) for it in revision_set.revisions)
            revisions = dict.fromkeys([*filter(None, listed), *borrowers.get((namespace, name), ())])
            parents = [it for it in revision_set.splits if it in sets.children(revision_set, SERVICES)]
            _add_set(
                configs, known, revision_set, [(it, own_service.get(it.identity.uid)) for it in revisions], parents
            )
    return configs


async def require_fresh_caches(client: KubeClient, caches: Caches, namespace: str) -> None:
    """Raises KubeError while the caches lack one of the namespace's PodAutoscalers or RevisionSets, or an edit of one.

    A replica can get a shard while a watch is behind, and must not undo what the last owner did for such an object.
    """
    for resource, find in (AUTOSCALERS, caches.autoscalers.named), (REVISION_SETS, caches.revision_sets.get):
        with ignoring(404):
            for body in (await client.get(resource.path(namespace)))["items"]:
                identity, generation = Identity.of(body), body["metadata"]["generation"]
                known = find(namespace, identity.name)
                if not (known and known.identity == identity and known.generation >= generation):
                    raise KubeError(f"the watch of {resource} has yet to show the latest of {identity.name}")


def _add_set(
    configs: dict[Key, ServiceConfig],
    known: Mapping[Key, ServiceConfig],
    revision_set: RevisionSet,
    revisions: list[tuple[Autoscaler, Key | None]],
    services: list[str],
) -> None:
    """Each revision comes with the Service of its own, if it has one."""
    (namespace, name, uid), keys = revision_set.identity, dict[str, Key]()
    parents = tuple((namespace, service) for service in services)
    for autoscaler, own_service in revisions:
        key = own_service or revision_key(namespace, name, autoscaler.identity.name)
        if config := configs[key] if own_service else _without_service(autoscaler, revision_set, known.get(key)):
            configs[key] = replace(config, revision=autoscaler.identity.name, parents=parents)
            keys[autoscaler.identity.name] = key
    for service, weights in revision_set.splits.items():
        key = namespace, service
        split = tuple((keys[revision], percent) for revision, percent in weights.items() if revision in keys)
        # A first revision has its autoscaler a moment before status names it.
        newest = keys.get(revision_set.status.get("latestRevision", "")) or next(iter(keys.values()), key)
        if key in parents and (busiest := configs.get(max(split, key=lambda it: it[1])[0] if split else newest)):
            activation = busiest.activation.model_copy(update={"service": service})
            configs[key] = ServiceConfig(
                uid,
                busiest.target,
                activation,
                split=split,
                revisions=tuple(keys.values()),
                is_of_a_set=True,
                needs_cache_check=len(split) < len(weights),
            )


def _without_service(
    autoscaler: Autoscaler, revision_set: RevisionSet, known: ServiceConfig | None
) -> ServiceConfig | None:
    (_, name, uid), spec, set_spec = autoscaler.identity, autoscaler.parsed.spec, revision_set.parsed.spec
    annotation = autoscaler.annotations.get(PORTS_ANNOTATION, "")
    ports = set_spec.ports if set_spec else (known.ports or ()) if known else kept_ports(annotation)
    ports = ports_of_revision(ports, annotation)
    usual = Activation(service=revision_set.identity.name)
    if spec:
        is_ours = spec.activation is None or spec.activation.service == usual.service
        return (
            ServiceConfig(uid, spec.scale_target_ref, spec.activation or usual, autoscaler, ports=ports)
            if is_ours
            else None
        )
    # A slip in an edit must not take a revision's route away.
    if known and known.autoscaler_uid == uid:
        return replace(known, autoscaler=None, ports=ports)
    target = TargetRef(kind="Deployment", name=name) if SET_LABEL in autoscaler.labels else autoscaler.target
    return ServiceConfig(uid, target, usual, ports=ports) if target else None


def _may_want(autoscaler: Autoscaler | None, service: str) -> bool:
    if autoscaler is None:
        return False
    # A slip in an edit must not take a Service's route away.
    spec = autoscaler.parsed.spec
    return spec is None or (spec.activation is not None and spec.activation.service == service)

"""Whose each address is, and the NetworkPolicies of the namespaces where activation is on."""

import secrets
from collections.abc import Callable

from upswell.kube.client import Json
from upswell.kube.informer import Identity
from upswell.kube.resources import NAMESPACES, NETWORK_POLICIES, NODES, PODS, SERVICES, Resource
from upswell.kube.watches import Subscription, Watches
from upswell.network.directory import Directory
from upswell.network.policies import Policy
from upswell.network.source_sets import SourceSets


class NetworkCache:
    """Feeds a Directory from the watches, and keeps each namespace's ingress policies."""

    def __init__(
        self,
        watches: Watches,
        namespaces: tuple[str, ...],
        *,
        every_pod: bool,
        every_namespace: bool,
        policies_in: tuple[str, ...] | None,
    ) -> None:
        """With `every_pod` it follows all pods and nodes. An empty `policies_in` means everywhere."""
        self.directory = directory = Directory()
        self.source_sets = SourceSets(directory, secrets.token_hex(4))
        self._policies: dict[str, dict[str, Policy]] = {}
        self._snapshots: dict[str, tuple[Policy, ...]] = {}

        def follow(
            resource: Resource, store: Callable[[str, str, Json | None], None], scope: tuple[str, ...] = ()
        ) -> Subscription:
            return watches.subscribe(
                resource,
                lambda body: store(*Identity.of(body)[:2], body),
                lambda gone: store(gone.namespace, gone.name, None),
                namespaces=scope,
            )

        self.subscriptions = [
            follow(PODS, directory.set_pod, () if every_pod else namespaces),
            follow(SERVICES, directory.set_service, namespaces),
        ]
        if every_pod:
            self.subscriptions.append(follow(NODES, directory.set_node))
        if every_namespace:
            self.subscriptions.append(follow(NAMESPACES, directory.set_namespace))
        if policies_in is not None:
            self.subscriptions.append(follow(NETWORK_POLICIES, self._set_policy, policies_in))

    def policies(self, namespace: str) -> tuple[Policy, ...]:
        """It stays the same object until one of them changes."""
        return self._snapshots.get(namespace, ())

    def _set_policy(self, namespace: str, name: str, body: Json | None) -> None:
        policies = self._policies.setdefault(namespace, {})
        policies.pop(name, None)
        if body and (policy := Policy.of(body)):
            policies[name] = policy
        self._snapshots[namespace] = tuple(policies.values())
        if not policies:
            del self._policies[namespace], self._snapshots[namespace]

"""Making, updating and deleting the objects of one RevisionSet. Nothing is touched that it does not control."""

import json
from collections.abc import Callable, Collection, Mapping

from upswell.api.revision_set import SET_LABEL, TEMPLATE_ANNOTATION, RevisionSetSpec, revision_number, template_text
from upswell.cache.revision_sets import Child, RevisionSet, RevisionSetCache, controlling_set
from upswell.control.revisions import manifests
from upswell.kube.client import JSON_PATCH, ApiError, Json, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.informer import Identity
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, SERVICES, Resource
from upswell.revisions import ports
from upswell.runtime.conditions import MOVING, Condition

_KINDS = {AUTOSCALERS: "PodAutoscaler", DEPLOYMENTS: "Deployment", SERVICES: "Service"}
_STRICT = {"fieldValidation": "Strict"}
"""A misspelt field of the template would otherwise be dropped in silence."""


class RefusedError(Exception):
    """The spec cannot be carried out, and trying again at once would not help."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.condition = Condition(False, reason, message)


class Children:
    """The Deployments, PodAutoscalers and Services that one RevisionSet controls."""

    def __init__(
        self, revision_set: RevisionSet, client: KubeClient, cache: RevisionSetCache, tell: Callable[[str, str], None]
    ) -> None:
        self._set, self._client, self._cache, self._tell = revision_set, client, cache, tell
        self._namespace = revision_set.identity.namespace
        self._generations: dict[str, int] = {}
        """That of each PodAutoscaler when its spec was known to be ours, by UID."""
        self._deployments: dict[str, Child] = {}
        self._has_listed = False
        self._synced: object = None
        self._template: tuple[RevisionSetSpec | None, str] = None, ""

    async def refresh(self) -> None:
        """Find the revisions, for the calls that follow.

        One that seems to be gone loses its autoscaler and its traffic, so only the API server may say that it is. The
        watch can lack what the last owner made, or be replaying the end of an earlier object of the same name.
        """
        cached = self._of(DEPLOYMENTS)
        if self._has_listed and self._deployments.keys() <= cached.keys():
            self._deployments = cached
            return
        _, name, uid = self._set.identity
        found = await self._client.get(DEPLOYMENTS.path(self._namespace), {"labelSelector": f"{SET_LABEL}={name}"})
        ours = (body for body in found["items"] if controlling_set(body) == uid)
        listed = {body["metadata"]["name"]: Child.of(DEPLOYMENTS, body, uid) for body in ours}
        self._deployments = {name: it for name, it in (self._of(DEPLOYMENTS) | listed).items() if not it.is_deleted}
        self._has_listed = True

    def revisions(self) -> list[str]:
        """Oldest first."""
        return sorted(self._deployments, key=self._number)

    def count(self) -> int:
        """How many numbers have been used."""
        return max([self._set.status.get("revisionCount", 0), *map(self._number, self._deployments)])

    def _number(self, name: str) -> int:
        return revision_number(self._set.identity.name, name) or 0

    async def make_latest(self, spec: RevisionSetSpec, count: int = 0) -> str:
        """The revision of the present template, which is made unless it exists. Its number is above `count`."""
        if self._template[0] is not spec:
            self._template = spec, template_text(spec.template or {})
        text, deployments = self._template[1], self._deployments
        if found := next((it for it, child in deployments.items() if _template_of(child) == text), None):
            return found
        name = f"{self._set.identity.name}-{max(count, self.count()) + 1}"
        manifest = manifests.deployment(self._set.identity, name, spec)
        # Neither is made unless both can be.
        if await self._read(AUTOSCALERS, name) is None:
            await self._create(AUTOSCALERS, manifests.pod_autoscaler(self._set.identity, name, spec), is_trial=True)
        if _template_of(await self._create(DEPLOYMENTS, manifest)) != text:
            return await self.make_latest(spec, self._number(name))  # Our watch had yet to show that one.
        self._tell("RevisionCreated", f"made the revision {name} for a new template")
        return name

    async def sync_autoscalers(self, spec: RevisionSetSpec, latest: str | None) -> None:
        autoscalers, deployments = self._of(AUTOSCALERS), dict(self._deployments)
        if self._synced == (inputs := (spec, latest, autoscalers, deployments.keys())):
            return
        # A later generation than the first may be an edit that was made while nobody led.
        self._generations = {it.uid: self._generations.get(it.uid, 1) for it in autoscalers.values()}
        for name in autoscalers.keys() - deployments.keys():
            await self._delete(AUTOSCALERS, name)
        for name, deployment in deployments.items():
            manifest, child = manifests.pod_autoscaler(self._set.identity, name, spec), autoscalers.get(name)
            before = child.annotations if child else {}
            own_ports = ports.annotation(
                spec.ports, before.get(ports.ANNOTATION, ""), _parsed_template(deployment), is_latest=name == latest
            )
            annotations = manifest["metadata"]["annotations"] | {ports.ANNOTATION: own_ports}
            if child is None:
                await self._create(
                    AUTOSCALERS, manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}
                )
            # With the template gone there is no `autoscaling` either, and the revisions keep what they have.
            elif spec.template and (
                child.generation > self._generations[child.uid] or not annotations.items() <= before.items()
            ):
                changes = {"/spec": manifest["spec"], "/metadata/annotations": before | annotations}
                self._generations[child.uid] = (await self._patch(AUTOSCALERS, name, child, changes)).generation
        self._synced = inputs

    async def sync_service(self, name: str, spec: RevisionSetSpec, targets: Mapping[str, int | str | None]) -> None:
        child = self._of(SERVICES).get(name)
        wanted = manifests.service_ports(spec, targets, child.spec.get("ports", []) if child else [])
        if child is None:
            await self._create(SERVICES, manifests.service(self._set.identity, name, wanted))
        elif wanted != child.spec.get("ports"):
            await self._patch(SERVICES, name, child, {"/spec/ports": wanted})

    async def delete_services(self, *, keep: Collection[str]) -> None:
        for name in self._of(SERVICES).keys() - {*keep}:
            await self._delete(SERVICES, name)

    async def delete_revision(self, name: str) -> None:
        """The Deployment goes first, since a PodAutoscaler would be made again for it."""
        await self._delete(DEPLOYMENTS, name)
        del self._deployments[name]
        await self._delete(AUTOSCALERS, name)
        self._tell("RevisionDeleted", f"deleted the revision {name}, which was past revisionHistoryLimit")

    def _of(self, resource: Resource) -> dict[str, Child]:
        return {name: it for name, it in self._cache.children(self._set, resource).items() if not it.is_deleted}

    async def _read(self, resource: Resource, name: str) -> Child | None:
        """For when the watch may be behind."""
        with ignoring(404):
            body = await self._client.get(resource.path(self._namespace, name))
            if "deletionTimestamp" in body["metadata"] or self._is_predecessors(body):
                raise RefusedError(MOVING, f"waiting for the earlier {_KINDS[resource]} {name} to be deleted")
            if controlling_set(body) != self._set.identity.uid:
                message = f"a {_KINDS[resource]} named {name} exists, and is not this RevisionSet's; rename one of them"
                raise RefusedError("NameTaken", message)
            return self._noted(resource, body)
        return None

    def _is_predecessors(self, body: Json) -> bool:
        """It is of a deleted RevisionSet of the same name, and the garbage collector has yet to come to it."""
        (_, name, uid), owner = self._set.identity, controlling_set(body)
        owners = body["metadata"].get("ownerReferences") or ()
        return owner != uid and any((it["uid"], it["name"]) == (owner, name) for it in owners)

    async def _create(self, resource: Resource, manifest: Json, *, is_trial: bool = False) -> Child | None:
        name, params = manifest["metadata"]["name"], _STRICT | ({"dryRun": "All"} if is_trial else {})
        try:
            body = await self._client.create(resource.path(self._namespace), manifest, params)
        except ApiError as error:
            if error.status == 409 and (found := await self._read(resource, name)):
                return found
            raise _refusal(error, resource, name) from error
        return None if is_trial else self._noted(resource, body)

    async def _patch(self, resource: Resource, name: str, child: Child, changes: Json) -> Child:
        patch: list[Json] = [{"op": "replace", "path": "/metadata/uid", "value": child.uid}]
        patch += ({"op": "add", "path": path, "value": value} for path, value in changes.items())
        try:
            body = await self._client.patch(resource.path(self._namespace, name), patch, content_type=JSON_PATCH)
        except ApiError as error:
            raise _refusal(error, resource, name) from error
        return self._noted(resource, body)

    async def _delete(self, resource: Resource, name: str) -> None:
        if child := (self._deployments if resource == DEPLOYMENTS else self._of(resource)).get(name):
            with ignoring(404, 409):
                options = {"preconditions": {"uid": child.uid}, "propagationPolicy": "Background"}
                await self._client.delete(resource.path(self._namespace, name), options)
            self._cache.forget_child(resource, Identity(self._namespace, name, child.uid))

    def _noted(self, resource: Resource, body: Json) -> Child:
        self._cache.note_child(resource, body)
        child = self._cache.children(self._set, resource)[name := body["metadata"]["name"]]
        if resource == DEPLOYMENTS:
            self._deployments[name] = child
        return child


def _template_of(deployment: Child | None) -> str | None:
    return deployment.annotations.get(TEMPLATE_ANNOTATION) if deployment else None


def _parsed_template(deployment: Child) -> Json | None:
    """None if someone has edited its annotation."""
    try:
        template = json.loads(_template_of(deployment) or "")
    except (ValueError, RecursionError):
        return None
    return template if isinstance(template, dict) else None


def _refusal(error: ApiError, resource: Resource, name: str) -> RefusedError:
    """Even a passing fault, such as a webhook being down, must not keep the revisions that exist from being judged."""
    reason = "InvalidSpec" if error.status in (400, 422) else "WriteRefused"
    return RefusedError(reason, f"the API server refuses the {_KINDS[resource]} {name}: {error}")

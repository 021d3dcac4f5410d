"""Authentication: only a live pod of the activators' service account may use the link."""

import base64
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from upswell.kube.client import Json, KubeClient
from upswell.kube.errors import ignoring
from upswell.kube.resources import PODS, Resource
from upswell.link.messages import AUDIENCE
from upswell.sources.pods import is_serving

TOKEN_REVIEWS = Resource("authentication.k8s.io/v1", "tokenreviews")
_EXTRA = "authentication.kubernetes.io/"


@dataclass(frozen=True, slots=True)
class Activator:
    """What the API server says of an activator's pod. None of it is the caller's own claim."""

    uid: str
    name: str
    node: str
    address: str
    addresses: tuple[str, ...] = ()
    """One for each IP family, starting with `address`."""


class UntrustedError(Exception):
    """The caller is not an activator. The text says why, and quotes nothing that the caller sent."""


class NotYetError(Exception):
    """The caller may be an activator, and should try again."""


class _Claims(msgspec.Struct):
    sub: str


class Authenticator:
    """Asks the API server whose token a caller presents, and whether that pod is still running."""

    def __init__(self, kube: KubeClient, namespace: str, service_account: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._user = f"system:serviceaccount:{namespace}:{service_account}"

    async def identify(self, token: str) -> Activator:
        # The unverified subject only ever refuses: it spares the API server a review of a token that cannot pass.
        if _claimed_subject(token) != self._user:
            raise UntrustedError(f"the token is not that of {self._user}")
        review = {"spec": {"token": token, "audiences": [AUDIENCE]}}
        status = (await self._kube.create(TOKEN_REVIEWS.path(), review, retry=False)).get("status", {})
        if not status.get("authenticated") or AUDIENCE not in status.get("audiences", ()):
            raise UntrustedError(f"the API server does not accept the token for the audience {AUDIENCE}")
        if status["user"].get("username") != self._user:
            raise UntrustedError(f"the token is not that of {self._user}")
        extra = {key.removeprefix(_EXTRA): values[0] for key, values in status["user"].get("extra", {}).items()}
        name, uid = extra.get("pod-name"), extra.get("pod-uid")
        if not (name and uid):
            raise UntrustedError("the token is not bound to a pod")
        pod = await self.live_pod(name, uid)
        if pod is None:
            raise UntrustedError("the token's pod has ended")
        # Tokens name their node since Kubernetes 1.30.
        node = extra.get("node-name") or pod["spec"].get("nodeName")
        addresses = tuple(entry["ip"] for entry in pod["status"].get("podIPs", ()))
        if not (node and addresses):
            raise NotYetError("the pod has no address yet")
        return Activator(uid, name, node, addresses[0], addresses)

    async def may_be_serving(self, name: str, uid: str) -> bool:
        """Whether an activator that is not connected could still be sending requests to pods."""
        pod = await self.live_pod(name, uid)
        # A terminating pod is unready while it drains.
        return pod is not None and ("deletionTimestamp" in pod["metadata"] or is_serving(pod))

    async def live_pod(self, name: str, uid: str) -> Json | None:
        with ignoring(404):
            pod = await self._kube.get(PODS.path(self._namespace, name), retry=False)
            deadline = pod["metadata"].get("deletionTimestamp")
            overdue = deadline is not None and datetime.fromisoformat(deadline) < datetime.now(UTC)
            ended = overdue or pod["status"].get("phase") in ("Succeeded", "Failed")
            return None if ended or pod["metadata"]["uid"] != uid else pod
        return None


def _claimed_subject(token: str) -> str | None:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims).sub
    except (IndexError, ValueError, msgspec.DecodeError, RecursionError):
        return None

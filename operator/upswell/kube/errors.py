"""What can go wrong in a call to the API server."""

import contextlib
from collections.abc import Iterator


class KubeError(Exception):
    """A call that did not succeed. Its text names the cause in one line."""


class ApiError(KubeError):
    """The API server answered with an error."""

    def __init__(self, status: int, reason: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(f"{message} ({status} {reason})" if reason else f"{message} ({status})")
        self.status = status
        self.reason = reason
        self.message = message
        self.retry_after = retry_after


class Unreachable(KubeError):  # noqa: N818
    """The API server did not answer, so a write may or may not have happened."""


class FencedError(KubeError):
    """A write was not sent, because it is not, or is no longer, this replica's to make."""


class CredentialsError(KubeError):
    """There is no usable kubeconfig or service account."""


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress the API server's errors with these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise

"""What the link needs to know of the replica that it runs in."""

from collections.abc import Callable
from typing import Protocol

from upswell.link.messages import ReplicaAddress


class Replica(Protocol):
    """This replica among the others."""

    @property
    def identity(self) -> str: ...

    @property
    def epoch(self) -> int:
        """Higher than that with which any earlier owner of one of our routes took it up."""

    @property
    def leads(self) -> bool: ...

    def peers(self) -> tuple[ReplicaAddress, ...]: ...

    def subscribe(self, on_peers: Callable[[], None]) -> None: ...

    def take_all_shards(self, is_needed: bool) -> None: ...

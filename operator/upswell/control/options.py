"""How the operator was asked to run."""

from dataclasses import dataclass
from pathlib import Path

from upswell.network.endpoints import AllowList


@dataclass(frozen=True, slots=True, kw_only=True)
class ActivationOptions:
    """The settings of sleeping and waking."""

    namespaces: tuple[str, ...]
    """Empty means all."""
    link_listen: tuple[str, int]
    link_address: str | None
    """The host at which activators reach this very replica."""
    link_certificates: Path
    activator_namespace: str
    activator_account: str
    beacon_image: str | None
    beacon_port: int
    propagation_delay: float
    """The seconds that proxies and load balancers get to follow a changed EndpointSlice."""
    network_policies: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The settings of the operator as a whole."""

    kubeconfig: Path | None
    listen: tuple[str, int] | None
    namespaces: tuple[str, ...]
    """Empty means all."""
    placement: bool
    aibrix: bool
    leader_election: bool
    shards: int
    lease_name: str
    lease_namespace: str | None
    allow_local_endpoints: bool
    allowed_endpoints: AllowList
    activation: ActivationOptions | None

"""upswell operator"""

import enum
import logging
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from upswell.api.clock import parse_duration
from upswell.cli.inputs import host_and_port
from upswell.cli.output import Format
from upswell.control.options import ActivationOptions, Options
from upswell.network.endpoints import AllowList

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
PropagationDelay = Annotated[
    str, typer.Option(metavar="DURATION", help="How long proxies get to follow a changed EndpointSlice.")
]


class Level(enum.StrEnum):
    """The least severe log lines to write."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def operator(
    kubeconfig: Annotated[
        Path | None, typer.Option(help="The cluster to use. Default: $KUBECONFIG, else the pod's service account.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz here.")
    ] = None,
    namespace: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Act only here. Repeatable. Default: everywhere."),
    ] = None,
    placement: Annotated[bool, typer.Option(help="Bind the pods that say schedulerName: upswell.")] = True,
    aibrix: Annotated[bool, typer.Option("--aibrix", help="Also serve AIBrix's PodAutoscalers.")] = False,
    leader_election: Annotated[bool, typer.Option(help="Share the work with other replicas, through Leases.")] = True,
    shards: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="Into how many parts the replicas divide the work.")
    ] = 64,
    lease_name: Annotated[str, typer.Option(help="Replicas that share a Lease share the work.")] = "upswell",
    lease_namespace: Annotated[str | None, typer.Option(help='Default: the pod\'s own, else "default".')] = None,
    allow_local_endpoints: Annotated[
        bool,
        typer.Option("--allow-local-endpoints", help="Let external sources read loopback and link-local addresses."),
    ] = False,
    allow_endpoint: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Let all endpoints read this NAMESPACE, NAMESPACE/SERVICE or CIDR, or * for anything. Repeatable.",
        ),
    ] = None,
    activation_namespace: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Let targets here sleep. Repeatable; * means wherever the operator acts."),
    ] = None,
    link_listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where activators connect.")] = ":8443",
    link_address: Annotated[
        str | None, typer.Option(metavar="HOST", help="Where activators find this replica. Default: its own address.")
    ] = None,
    link_certificates: Annotated[Path | None, typer.Option(help="A folder with tls.crt and tls.key for that.")] = None,
    activator_account: Annotated[
        str | None, typer.Option(metavar="NAMESPACE/NAME", help="The activators' service account.")
    ] = None,
    beacon_image: Annotated[str | None, typer.Option(help="The image for activation.beacon: Upswell's own.")] = None,
    beacon_port: Annotated[
        int, typer.Option(metavar="PORT", min=1, max=65535, help="Where activators hear beacons.")
    ] = 8081,
    propagation_delay: PropagationDelay = "30s",
    network_policies: Annotated[
        bool, typer.Option(help="Have activators admit only what the targets' NetworkPolicies admit.")
    ] = True,
    log_format: Annotated[Format, typer.Option(help="How to write log lines, on stderr.")] = Format.TEXT,
    log_level: Annotated[Level, typer.Option(help="The least severe lines to write.")] = Level.INFO,
) -> None:
    """Run the operator."""
    namespaces = tuple(dict.fromkeys(namespace or ()))
    sleepy = tuple(dict.fromkeys(activation_namespace or ()))
    for name in (*namespaces, *(set(sleepy) - {"*"}), lease_namespace or "default"):
        if not _NAMESPACE.fullmatch(name):
            raise typer.BadParameter(f"{name!r} is not a namespace's name; repeat --namespace to give several")
    activation = None
    if sleepy:
        if not (link_certificates and activator_account):
            raise typer.BadParameter("--activation-namespace needs --link-certificates and --activator-account")
        if namespaces and set(sleepy) - {"*", *namespaces}:
            raise typer.BadParameter("every --activation-namespace must also be a --namespace")
        account = namespaced_name(activator_account, "--activator-account")
        activation = ActivationOptions(
            namespaces=namespaces if "*" in sleepy else sleepy,
            link_listen=host_and_port(link_listen, "--link-listen"),
            link_address=link_address,
            link_certificates=link_certificates,
            activator_namespace=account[0],
            activator_account=account[1],
            beacon_image=beacon_image,
            beacon_port=beacon_port,
            propagation_delay=duration(propagation_delay, "--propagation-delay"),
            network_policies=network_policies,
        )
    try:
        allowed_endpoints = AllowList.parse(allow_endpoint or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow-endpoint") from None
    options = Options(
        kubeconfig=kubeconfig,
        listen=None if listen is None else host_and_port(listen, "--listen"),
        namespaces=namespaces,
        placement=placement,
        aibrix=aibrix,
        leader_election=leader_election,
        shards=shards,
        lease_name=lease_name,
        lease_namespace=lease_namespace,
        allow_local_endpoints=allow_local_endpoints,
        allowed_endpoints=allowed_endpoints,
        activation=activation,
    )

    # As a container's first process it would ignore the signal until the event loop claims it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    import uvloop

    from upswell.cli.logs import configure_logging
    from upswell.control.manager import StartError, run_operator
    from upswell.http.sockets import raise_file_limit

    configure_logging(as_json=log_format is Format.JSON, level=log_level)
    raise_file_limit()
    try:
        uvloop.run(run_operator(options))
    except StartError as error:
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None


def namespaced_name(text: str, flag: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    if not (_NAMESPACE.fullmatch(namespace) and name):
        raise typer.BadParameter("write it as NAMESPACE/NAME", param_hint=flag)
    return namespace, name


def duration(text: str, flag: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None

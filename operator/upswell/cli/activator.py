"""`upswell activator`: run the proxy that holds requests on one node."""

import ipaddress
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from upswell.activator.options import Options
from upswell.cli.inputs import host_and_port
from upswell.cli.operator import Level
from upswell.cli.output import Format


def activator(
    operator: Annotated[
        list[str],
        typer.Option(metavar="HOST:PORT", help="The link of any operator replica. Repeatable; each is tried in turn."),
    ],
    token_file: Annotated[Path, typer.Option(help="This pod's token, with the audience upswell.dev/link.")],
    ca_file: Annotated[Path, typer.Option(help="The link's certificate.")],
    host: Annotated[str, typer.Option(help="The IP address for routes and beacons. Default: every address.")] = "",
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz here.")
    ] = None,
    beacon_port: Annotated[
        int | None, typer.Option(metavar="PORT", min=1, max=65535, help="Take beacons' calls here.")
    ] = None,
    linger_seconds: Annotated[
        float,
        typer.Option(
            metavar="N", min=0, help="Keep a port open this long after it has left the path and its last client."
        ),
    ] = 30,
    drain_seconds: Annotated[
        float,
        typer.Option(metavar="N", min=0, help="After SIGTERM, keep accepting this long while EndpointSlices change."),
    ] = 5,
    log_format: Annotated[Format, typer.Option(help="How to write log lines, on stderr.")] = Format.TEXT,
    log_level: Annotated[Level, typer.Option(help="The least severe lines to write.")] = Level.INFO,
) -> None:
    """Run the node proxy that holds requests while targets wake."""
    operators = tuple(host_and_port(text, "--operator") for text in operator)
    if not all(name and port for name, port in operators):
        raise typer.BadParameter("give both a host and a port, like upswell-link:8443", param_hint="--operator")
    try:
        host = host and str(ipaddress.ip_address(host))
    except ValueError:
        raise typer.BadParameter(f"{host!r} is not an IP address", param_hint="--host") from None
    options = Options(
        operators=operators,
        token_file=token_file,
        ca_file=ca_file,
        host=host,
        listen=None if listen is None else host_and_port(listen, "--listen"),
        beacon_port=beacon_port,
        linger_seconds=linger_seconds,
        drain_seconds=drain_seconds,
    )

    # As a container's first process it would ignore the signal until the event loop claims it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    import uvloop

    from upswell.activator.process import StartError, run_activator
    from upswell.cli.logs import configure_logging

    configure_logging(as_json=log_format is Format.JSON, level=log_level)
    try:
        uvloop.run(run_activator(options))
    except StartError as error:
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None

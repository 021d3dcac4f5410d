"""Three real replicas under moving load, churn and seeded faults. Exits with 1 on a violation, or if none struck."""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from faults import plans
from faults.rig import enter_private_network, require_machine
from faults.run import run
from upswell.sandbox.programs import fetch
from upswell.sandbox.support import SandboxError

SPELLS = 0.25, 0.75
"""Shares of the time. The first warms the process up, so that a small leak shows in the second."""
CALM_SECONDS = 90
"""Before a look at the memory: idle connections and workers end within a minute, and a full collection follows."""


def lasting(seconds, rounds):
    """The time counts from when the first round is asked for."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield next(rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults, not counting the rests")
    parser.add_argument("--seed", type=int, default=1, help="decides the faults, the load and the churn")
    parser.add_argument("--short", action="store_true", help="each kind of fault once, whatever the minutes")
    parser.add_argument("--logs", type=Path, help="keep the logs, and the audit log, in a new folder under this one")
    options = parser.parse_args()
    try:
        require_machine()
        asyncio.run(fetch())  # While there is still a way out.
    except SandboxError as error:
        sys.exit(str(error))
    enter_private_network()

    rounds = plans.endless(options.seed)
    timed = [lasting(60 * options.minutes * share, rounds) for share in SPELLS]
    with tempfile.TemporaryDirectory() as scratch:
        Path(options.logs or scratch).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="soak-", dir=options.logs or scratch)).resolve()
        spells, calm_seconds = ([plans.SHORT], 1) if options.short else (timed, CALM_SECONDS)
        report = asyncio.run(run(spells, options.seed, folder, calm_seconds=calm_seconds))
    print(json.dumps(report))
    sys.exit(1 if report["violations"] or not report["faults"] else 0)


if __name__ == "__main__":
    main()

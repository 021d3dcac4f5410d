"""Two real operators under moving load, churn and seeded faults. Exits with 1 if anything was violated."""

import argparse
import asyncio
import itertools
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="no fault begins after this long")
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

    end = time.monotonic() + 60 * options.minutes
    timed = itertools.takewhile(lambda _: time.monotonic() < end, plans.endless(options.seed))
    with tempfile.TemporaryDirectory() as scratch:
        Path(options.logs or scratch).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="soak-", dir=options.logs or scratch)).resolve()
        # Before the baseline: the probe's objects go in 1 s, and the start's idle connections in 15 s.
        rounds, calm_seconds = (plans.SHORT, 1) if options.short else (timed, 20)
        report = asyncio.run(run(rounds, options.seed, folder, calm_seconds=calm_seconds))
    print(json.dumps(report))
    sys.exit(1 if report["violations"] else 0)


if __name__ == "__main__":
    main()

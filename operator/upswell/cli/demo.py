"""`upswell demo`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from upswell.cli.cluster_runner import run_in_sandbox
from upswell.cli.output import Format, OutputOption, print_json, refuse

if TYPE_CHECKING:
    from upswell.sandbox.demo.sleep import Nap
    from upswell.sandbox.demo.state import DemoState


def demo(
    quick: Annotated[bool, typer.Option("--quick", help="Use short windows, and end within two minutes.")] = False,
    output: OutputOption = Format.TEXT,
) -> None:
    """See it work on throw-away clusters.

    Two revisions grow and shrink under HTTP load, and a third sleeps and wakes.
    """

    async def play() -> tuple["DemoState", "Nap | None"]:
        from upswell.cli.demo_view import open_view
        from upswell.sandbox.demo.run import run_demo
        from upswell.sandbox.demo.scenario import scenario
        from upswell.sandbox.demo.sleep import run_nap

        with open_view(stderr=output is Format.JSON) as view:
            result = await run_demo(scenario(quick=quick), view)
        with open_view(stderr=output is Format.JSON) as view:
            return result, None if result.shortfalls else await run_nap(view.say, quick=quick)

    result, nap = run_in_sandbox(play)
    report(result, output, nap)


def report(result: "DemoState", output: Format, nap: "Nap | None" = None) -> None:
    if output is Format.JSON:
        revisions = [
            {
                "name": state.revision.name,
                "strategy": state.revision.strategy,
                "metric": state.revision.metric,
                "grew": state.grew,
                "shrank": state.shrank,
                "panicked": state.panicked,
                "peak_replicas": state.peak,
                "final_replicas": state.replicas,
                "replicas": state.history,
                "requests_served": state.served,
                "requests_failed": state.failed,
            }
            for state in result.revisions
        ]
        outcome = {"passed": not result.shortfalls, "load_seconds": round(result.seconds), "revisions": revisions}
        print_json(outcome | {"sleep": asdict(nap) if nap else None})
    else:
        print()
        for state in result.revisions:
            course = f"{state.history[0]} -> {state.peak} -> {state.replicas} replicas"
            print(f"{state.revision.name}: {course}; {state.served} requests served, {state.failed} failed.")
        if not result.shortfalls:
            print("Both revisions grew and shrank. To try your own manifests, run 'upswell cluster up'.")
    if result.shortfalls:
        refuse(f"The demo failed: {' and '.join(result.shortfalls)}.")

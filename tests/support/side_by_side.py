"""Tests that mostly wait, run at the same time. Each is still selected and reported by itself.

A fixture named `crowd` says what each of them gets for itself. Those in its scope, a module or a package, run together.
"""

import asyncio
import contextlib
import inspect
import io
import time


def side_by_side(scenario):
    """The first such test of a crowd runs all that are selected there. They take no parameters but fixtures."""

    async def test(crowd):
        await crowd.outcome_of(scenario)

    test.scenario, test.__name__, test.__doc__ = scenario, scenario.__name__, scenario.__doc__
    return test


def lengthy(scenario):
    """Under `side_by_side`: it starts first, so that it does not end long after the others."""
    scenario.is_lengthy = True
    return scenario


def reorder(items, folder, key):
    """Sorts the tests of one folder among themselves."""
    ours = iter(sorted((item for item in items if item.path.is_relative_to(folder)), key=key))
    items[:] = [next(ours) if item.path.is_relative_to(folder) else item for item in items]


class Crowd:
    def __init__(self, request, *, at_once=None, **own):
        """`own` maps a fixture's name to a function that makes it as an async context manager. Others are shared."""

        def belongs(item):
            has_its_own = hasattr(item.module, "crowd") and item.path != request.node.path
            return (
                hasattr(item.function, "scenario") and item.path.is_relative_to(request.node.path) and not has_its_own
            )

        self._scenarios = [item.function.scenario for item in request.session.items if belongs(item)]
        self._scenarios.sort(key=lambda scenario: not hasattr(scenario, "is_lengthy"))
        self._own = own
        names = {name for scenario in self._scenarios for name in inspect.signature(scenario).parameters}
        self._shared = {name: request.getfixturevalue(name) for name in sorted(names - own.keys())}
        self._room = asyncio.Semaphore(at_once or len(self._scenarios))
        self._tasks = {}
        self._printed = io.StringIO()

    async def outcome_of(self, scenario):
        if is_first := not self._tasks:
            self._began = time.monotonic()
            self._tasks = {each: asyncio.create_task(self._run(each)) for each in self._scenarios}
            with contextlib.redirect_stdout(self._printed):
                await asyncio.wait(self._tasks.values())
        if is_first or self._tasks[scenario].exception():
            print(self._printed.getvalue(), end="")
        await self._tasks[scenario]

    async def _run(self, scenario):
        async with self._room, contextlib.AsyncExitStack() as stack:
            fixtures = {
                name: await stack.enter_async_context(self._own[name]()) if name in self._own else self._shared[name]
                for name in inspect.signature(scenario).parameters
            }
            start = time.monotonic() - self._began
            try:
                await scenario(**fixtures)
            finally:
                print(f"{scenario.__name__} ran from {start:.0f} s to {time.monotonic() - self._began:.0f} s")

"""A Scaler's state as plain values, so that another process can go on from it without a warm-up.

Objects are written field by field. One whose fields differ from this release's is refused, and its Scaler then starts
afresh. Raise FORMAT when a field keeps its name but changes its meaning.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from upswell.scaling.delays import Delays, RollingMax
from upswell.scaling.flow import Flow
from upswell.scaling.recommendation import Sizing, SizingBasis
from upswell.scaling.scaler import Scaler
from upswell.scaling.slots import Basis, Second, Slots
from upswell.scaling.strategies import STRATEGIES
from upswell.scaling.strategies.adaptive.demand import Demand, GaugeServiceTime
from upswell.scaling.strategies.adaptive.hold import Hold
from upswell.scaling.strategies.adaptive.plans import Bursts, Planner
from upswell.scaling.strategies.adaptive.queueing import Backlog, Capacity
from upswell.scaling.window import Window

FORMAT = 1
_MUTABLE = (*STRATEGIES.values(), Slots, RollingMax, Demand, GaugeServiceTime, Hold, Planner, Bursts, Backlog, Capacity)
_BLANKS: dict[str, Callable[[], object]] = {
    **{kind.__name__: kind for kind in _MUTABLE},
    "Window": functools.partial(Window, 1),
    "Delays": functools.partial(Delays, current=0, now=0),
}
_VALUES: dict[str, Callable[..., object]] = {kind.__name__: kind for kind in (Flow, Sizing, Second, Basis, SizingBasis)}
_PLAIN = frozenset({type(None), bool, int, float, str})


class HistoryError(Exception):
    """The state is not one that this release could have saved for this Scaler."""


def save(scaler: Scaler) -> Any:
    return _save_fields({name: value for name, value in vars(scaler).items() if name != "settings"})


def restore(scaler: Scaler, saved: Any, *, clock_ahead_by: int) -> None:
    """This process's clock is so many seconds ahead of the saver's. On a HistoryError, the Scaler is unchanged."""
    draft = Scaler(scaler.settings)
    try:
        _fill(draft, {**saved, "settings": None})
        draft.settings = scaler.settings
        draft.shift(clock_ahead_by)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise HistoryError(repr(error)) from error
    if type(draft.strategy) is not type(scaler.strategy):
        raise HistoryError("it is of another strategy")
    vars(scaler).update(vars(draft))
    scaler.use_learned_target()


def _save(value: Any) -> Any:
    """A plain value stands for itself, and any other becomes a list that begins with the name of its type."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return ["array", value.shape, value.astype("<f8").tobytes()]
    if isinstance(value, deque):
        return ["deque", value.maxlen, [_save(it) for it in value]]
    if isinstance(value, str):
        return [kind.__name__, [str(value)], {}]
    if isinstance(value, tuple | list):
        return [kind.__name__, [_save(it) for it in value], {}]
    if dataclasses.is_dataclass(value):
        return [kind.__name__, [], _save_fields({it.name: getattr(value, it.name) for it in dataclasses.fields(value)})]
    return [kind.__name__, [], _save_fields(vars(value))]


def _save_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _save(value) for name, value in fields.items() if name != "__orig_class__"}


def _load(saved: Any) -> Any:
    if not isinstance(saved, list):
        return saved
    kind, first, second = saved
    if kind == "array":
        return np.frombuffer(second, "<f8").reshape(first).copy()
    if kind == "deque":
        return deque(map(_load, second), first)
    if kind in ("tuple", "list"):
        return tuple(map(_load, first))
    if kind in _VALUES:
        return _VALUES[kind](*map(_load, first), **{name: _load(value) for name, value in second.items()})
    return _fill(_BLANKS[kind](), second)


def _fill(blank: object, fields: dict[str, Any]) -> object:
    if fields.keys() != vars(blank).keys():
        raise ValueError(f"the fields of {type(blank).__name__} have changed")
    vars(blank).update((name, _load(value)) for name, value in fields.items())
    return blank

"""Choosing how many slots a load needs, by replaying it through many plans and taking the one that did best.

A plan is a reserve that it never goes under, an average of the load that it follows, and a margin on top of that. By
the square-root staffing rule, a load of L needs L + z * sqrt(L) slots, where z depends little on L.
"""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from upswell.scaling.delays import RollingMax
from upswell.scaling.recommendation import SizingBasis
from upswell.scaling.strategies.adaptive.demand import AVERAGE_SECONDS, MEMORY_SECONDS, Demand
from upswell.scaling.strategies.adaptive.hold import hold_seconds

Floats = NDArray[np.float64]

_MARGINS = np.array([0, 0.4, 0.9, 2, 3, 4, 7])
"""The values of z."""
_RESERVE_STEP, _MOST_RESERVES = 1.1, 80
_ORDERS_KEPT = 16
PLAN_EVERY = 2
_PRICE_OF_LATENESS = 0.09
"""On an even load, a plan that would have used the whole allowance ranks as if it cost this much more."""
_AIMED_SPENDING = 0.4
"""The share of the allowance that we mean to use. The rest is for what nobody foresees."""
_HEADROOM = 0.3
"""This share of a pod stays free at the mean load, so that a load at a pod's edge does not make it come and go."""
_BURST_SECONDS, _HIGHEST_BURST = 900, 8
"""A peak is remembered for this long. In the price of lateness it counts as at most this multiple of the average."""
_UNSEEN_BURST = 2
"""After a first short burst, allow for one that is larger by this many times its size."""
_USUAL_SECONDS = 20
"""A load that was there so recently is no burst."""


class Planner:
    """Runs each plan on a simulated fleet of its own, which has the real start-up time and gets the real arrivals.

    Its tables have a row for each reserve, and a column for each average and margin.
    """

    def __init__(self) -> None:
        self._reserves: Floats = np.zeros(1)
        self._held: Floats = np.zeros(4)
        shape = 1, len(self._held) * len(_MARGINS)
        self._late: Floats = np.zeros(shape)
        self._cost: Floats = np.zeros(shape)
        self._unfinished: Floats = np.zeros(shape)
        self._ready: Floats = np.zeros(shape)
        self._orders: deque[tuple[int, Floats]] = deque()
        self._elapsed = 0.0
        self._bursts = Bursts()

    def slots(self, demand: Demand, *, goal: float, pod_slots: float, startup: float) -> tuple[float, SizingBasis]:
        """What the best plan asks for now. `goal` is the share of requests that may be late."""
        used = self._late / (max(1, demand.requests) * goal)
        rank = np.log(self._cost) + _PRICE_OF_LATENESS * self._bursts.risk * used
        rows, columns = np.nonzero(rank == rank.min())
        followed = float(_with_margins(_loads(demand))[columns].mean())
        # A reserve lapses once no load has needed it for long. Otherwise one spike would be paid for for hours.
        reserve = min(float(self._reserves[rows].mean()), self._bursts.peak)
        if not demand.is_late:
            reserve += self._bursts.margin(reserve, startup)
        # The simulated fleets only approximate the real one, so the margin also grows with the real lateness.
        slots, spent = max(followed, reserve), min(1, demand.late_fraction / goal)
        least = demand.mean + _HEADROOM * min(pod_slots, math.sqrt(demand.mean))
        slots = max(slots + (spent - _AIMED_SPENDING) * math.sqrt(slots), least)
        return slots, SizingBasis.BURSTS if reserve > max(followed, least) else SizingBasis.LOAD

    def observe(self, demand: Demand, *, ready: int, pod_slots: float, startup: float) -> None:
        """Every simulated fleet gets this second's arrivals, and its busy slots finish at the pace of the real ones."""
        self._bursts.observe(demand)
        self._add_reserves(demand.offered, pod_slots)
        if demand.seconds == 1:
            self._ready.fill(max(1, ready) * pod_slots)
            self._unfinished.fill(demand.offered)
        else:
            entered = self._unfinished + demand.arrived
            self._unfinished = np.maximum(entered / (1 + demand.turnover), entered - demand.turnover * self._ready)
        waiting = self._unfinished - self._ready
        if waiting.max() > demand.arrived:
            self._late += np.minimum(np.maximum(waiting - demand.arrived, 0), 1) * demand.arrived_before
        if demand.seconds % PLAN_EVERY == 1:
            self._resize_fleets(demand, pod_slots, startup)

    def _resize_fleets(self, demand: Demand, pod_slots: float, startup: float) -> None:
        second, loads = demand.seconds, _loads(demand)
        self._held = np.maximum(loads, self._held + (loads - self._held) * (PLAN_EVERY / hold_seconds(startup)))
        slots = np.maximum(_with_margins(self._held), self._reserves[:, None])
        asked = np.ceil(np.maximum(slots / pod_slots - 1e-9, 1)) * pod_slots
        for _, order in self._orders:
            np.minimum(order, asked, out=order)  # A pod that was given up while it started must start anew.
        if not self._orders or second - self._orders[-1][0] >= startup / _ORDERS_KEPT:
            self._orders.append((second, asked))
        ready = self._ready
        while self._orders and second - self._orders[0][0] >= startup - PLAN_EVERY / 2:
            ready = np.maximum(self._ready, self._orders.popleft()[1])
        self._ready = np.minimum(ready, asked)

        kept = 1 - PLAN_EVERY / MEMORY_SECONDS
        self._cost = self._cost * kept + asked * PLAN_EVERY
        self._elapsed = self._elapsed * kept + PLAN_EVERY
        self._late *= kept

    def _add_reserves(self, offered: float, pod_slots: float) -> None:
        """A reserve above every load so far has never had a queue, so its past is known without having been run."""
        while self._reserves[-1] < offered and len(self._reserves) < _MOST_RESERVES:
            top = self._reserves[-1]
            reserve = max(top // pod_slots + 1, top * _RESERVE_STEP // pod_slots) * pod_slots
            self._reserves = np.append(self._reserves, reserve)
            self._cost = _with_row(self._cost, reserve * self._elapsed)
            self._ready = _with_row(self._ready, reserve)
            self._late, self._unfinished = _with_row(self._late), _with_row(self._unfinished)
            self._orders = deque((second, _with_row(asked, reserve)) for second, asked in self._orders)


class Bursts:
    """Allows for the bursts that have not been seen yet. The best plan was fitted only to those that have."""

    def __init__(self) -> None:
        self._average = self._sustained = self.peak = self._sum = self._sum_of_squares = 0.0
        self._peaks, self._averages, self._presents = (RollingMax[float](bucket=5) for _ in range(3))

    @property
    def risk(self) -> float:
        """A factor on a plan's lateness. A few peaks decide that of a bursty load, so the past flatters the plan."""
        return math.sqrt(min((self.peak + 1) / (self._average + 1), _HIGHEST_BURST))

    def margin(self, reserve: float, startup: float) -> float:
        """What to add to a reserve that is above the usual load. It shrinks as more time is spent in bursts."""
        usual = self._sustained + 2 * math.sqrt(self._sustained)
        busy_seconds = self._sum**2 / self._sum_of_squares if self._sum_of_squares > 1e-9 else 0
        return _UNSEEN_BURST * max(0, reserve - usual) * startup / (startup + busy_seconds + 1)

    def observe(self, demand: Demand) -> None:
        load, now, kept = demand.offered, demand.seconds, 1 - 1 / MEMORY_SECONDS
        self._average += (load - self._average) / AVERAGE_SECONDS
        self.peak = self._peaks.record(load, seconds=_BURST_SECONDS, now=now)
        self._sustained = max(
            self._averages.record(self._average, seconds=_BURST_SECONDS, now=now),
            self._presents.record(demand.present, seconds=_USUAL_SECONDS, now=now),
        )
        self._sum, self._sum_of_squares = self._sum * kept + load, self._sum_of_squares * kept + load * load


def _loads(demand: Demand) -> Floats:
    return np.array([demand.offered, demand.expected, demand.recent, demand.average])


def _with_margins(loads: Floats) -> Floats:
    column = loads[:, None]
    slots: Floats = column + _MARGINS * np.sqrt(column)
    return slots.ravel()


def _with_row(table: Floats, least: float = 0) -> Floats:
    return np.vstack((table, np.maximum(table[-1], least)))

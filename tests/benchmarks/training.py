"""The generated cases on which Adaptive's constants are chosen, and their score for cost and lateness."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.hindsight import GOAL
from upswell.simulation.alternatives import smallest_fixed_fleet
from upswell.simulation.generated import poisson_trace
from upswell.simulation.run import Pods
from upswell.simulation.trace import Trace

MOST_PODS = 400
_MOST_REQUESTS_A_SECOND = 30


def score(late, cost_ratio):
    """Lower is better. Cost counts thrice above 1.05 times the peer's, and missing the goal is as bad as 28% more."""
    missed = 0.25 + math.log(late / GOAL) / 2 if late > GOAL else 0
    return math.log(cost_ratio) + 2 * max(0, math.log(cost_ratio / 1.05)) + missed


class Draw(np.random.RandomState):
    def between(self, least, most):
        """Each factor of the range is as likely as any other."""
        return math.exp(self.uniform(math.log(least), math.log(most)))


def steady(draw, time):
    return np.ones(len(time))


def steps(draw, time):
    rates, ratio = np.ones(len(time)), draw.between(1.3, 6)
    for start in np.sort(draw.randint(120, len(time) - 120, draw.randint(1, 6))):
        rates[start:] = ratio ** draw.uniform(-1, 1)
    return rates


def ramp(draw, time):
    start, length = draw.uniform(0, 0.4) * len(time), draw.between(0.1, 1) * len(time)
    ends = draw.permutation([1, draw.between(2, 15)])
    return np.interp(time, [start, start + length, start + 2 * length], [*ends, draw.choice(ends)])


def wave(draw, time):
    return 1 + draw.uniform(0.2, 0.95) * np.sin(2 * np.pi * (time / draw.between(400, 7200) + draw.uniform()))


def drift(draw, time):
    kept, spread, level = 1 - 1 / draw.between(20, 1200), draw.between(0.1, 0.7), 0
    shocks = draw.normal(0, spread * math.sqrt(1 - kept**2), len(time))
    return np.exp([level := kept * level + shock for shock in shocks])


def on_and_off(draw, time):
    rates, length = np.full(len(time), draw.between(0.01, 0.5)), draw.between(5, 180)
    gap, unevenness = length * draw.between(1, 10), draw.uniform()
    start = draw.uniform(0, gap)
    while start < len(time):
        end = start + length * draw.lognormal(0, unevenness / 2)
        rates[int(start) : int(end)] = draw.lognormal(0, unevenness / 2)
        start = end + gap * (1 - unevenness + unevenness * draw.exponential())
    return rates


def heavy_tails(draw, time):
    """Clients that come at random, and whose stays have a Pareto distribution."""
    rates, gap, shortest = np.full(len(time), draw.between(0.02, 1)), draw.between(5, 200), draw.between(2, 30)
    tail = draw.uniform(1.2, 2.5)
    for start in draw.randint(0, len(time), draw.poisson(len(time) / gap)):
        rates[start : start + int(shortest * (1 + draw.pareto(tail)))] += draw.lognormal(0, 0.6)
    return rates


def self_exciting(draw, time):
    """A Hawkes process of events, each of which brings requests and further events for a while."""
    fading, offspring, spontaneous = 1 / draw.between(3, 60), draw.uniform(0.5, 0.95), draw.between(0.01, 0.3)
    rates, excited = np.zeros(len(time)), 0
    for second in time:
        excited += fading * (draw.poisson(spontaneous + offspring * excited) - excited)
        rates[second] = spontaneous / 2 + excited
    return rates


def spike(draw, time):
    rates, start = np.ones(len(time)), draw.randint(120, len(time) - 300)
    rates[start : start + int(draw.between(5, 120))] = draw.between(2, 20)
    return rates


def rollout(draw, time):
    """A new revision, which gets a trickle at first and then all the traffic, at once or in stages."""
    shares, start = np.full(len(time), draw.between(0.02, 0.5)), 0
    for share in *np.sort(draw.uniform(shares[0], 1, draw.randint(3))), 1:
        start += int(draw.between(10, 300))
        shares[start:] = share
    return shares * (steady, drift, wave)[draw.randint(3)](draw, time) ** draw.uniform()


KINDS = (steady, steps, ramp, wave, drift, on_and_off, heavy_tails, self_exciting, spike, rollout)


def changing_lengths(draw, trace):
    """The requests get longer and shorter, as prompts or an engine's pace do."""
    factors = (drift, steps, wave)[draw.randint(3)](draw, np.arange(max(300, int(trace.span) + 1))) ** 0.5
    return Trace.of(trace.arrivals, trace.durations * (factors / factors.mean())[trace.arrivals.astype(int)])


def clumps(draw, trace):
    """Clients send several requests at once."""
    leads = draw.uniform(size=len(trace)) < 1 / draw.between(1.2, 4)
    return Trace.of(np.maximum.accumulate(trace.arrivals * leads), trace.durations)


def paced(draw, trace):
    """Arrivals are more even than chance, as behind a rate limit."""
    every = np.append(np.arange(0, len(trace) - 1, int(draw.between(4, 200))), len(trace) - 1)
    return Trace.of(np.interp(np.arange(len(trace)), every, trace.arrivals[every]), trace.durations)


def batches(draw, trace):
    """A job sends a batch at regular times, beside some of the other requests."""
    kept = draw.uniform(size=len(trace)) < draw.between(0.01, 1)
    size = 4 + int(draw.between(0.5, 4) * trace.durations.sum() / trace.span)
    times = np.repeat(np.arange(0, trace.span, draw.between(30, 500)), size)
    times += draw.uniform(0, draw.choice([0, 1, 5]), len(times))
    durations = draw.choice(trace.durations, len(times))
    return Trace.of(np.append(trace.arrivals[kept], times), np.append(trace.durations[kept], durations))


def surges(draw, trace):
    """Every few minutes the load grows to a small multiple of itself, for under a minute."""
    gap, length, extra = draw.between(90, 500), draw.between(8, 50), draw.between(0.6, 3)
    starts = np.cumsum(gap * draw.uniform(0.6, 1.4, int(trace.span / gap) + 1))
    ends = np.append(0, starts + length)[np.searchsorted(starts, trace.arrivals)]
    times = np.repeat(trace.arrivals, draw.poisson(extra * (trace.arrivals < ends)))
    times += draw.uniform(0, 2, len(times))
    durations = draw.choice(trace.durations, len(times))
    return Trace.of(np.append(trace.arrivals, times), np.append(trace.durations, durations))


TWISTS = (*[None] * 6, surges, batches, changing_lengths, changing_lengths, clumps, paced)
"""Ways in which real traffic departs from random arrivals of one kind of request."""


class Case(NamedTuple):
    kind: str
    trace: Trace
    pods: Pods
    metric: str


def case(seed):
    """Successive seeds take the kinds in turn, and successive rounds of the kinds take the twists."""
    draw, kind = Draw(seed), KINDS[seed % len(KINDS)]
    shape = kind(draw, np.arange(int(draw.between(1800, 5400))))
    slots, duration = int(draw.choice([1, 2, 4, 4, 8, 16])), draw.between(0.3, 30)
    rate = min(max(draw.between(0.7, 30) * slots / duration, 0.2), _MOST_REQUESTS_A_SECOND)
    trace = poisson_trace(shape / shape.mean() * rate, duration, seed=seed)
    if twist := TWISTS[seed // len(KINDS) % len(TWISTS)]:
        trace = twist(draw, trace)
    # A new service, one that was sized for the load of the moment, and one that was sized for all that comes.
    opening = math.ceil(1.3 * trace.offered_load()[30:120].mean() / slots)
    initial = draw.choice([1, max(1, opening), 0]) or smallest_fixed_fleet(trace, slots, GOAL, most=MOST_PODS)
    startup = draw.between(2, 120) if seed % 7 else draw.between(120, 900)
    pods = Pods(slots=slots, startup=round(startup), initial=int(initial))
    return Case(kind.__name__, trace, pods, "requests_in_flight" if draw.uniform() < 0.15 else "num_requests_running")

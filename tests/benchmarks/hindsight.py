"""What Adaptive is held against: settings chosen with the whole trace in view."""

import contextlib
import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support.traces import in_flight
from upswell.simulation.run import policy_of, run

GOAL = 0.05
METRICS = ("requests_in_flight", "num_requests_running")
PEERS = {
    "KPA": ("KPA", {}),
    "APA": ("APA", {}),
    "HPA": ("HPA", {}),
    "HPA, at most doubling,": ("HPA", {"maxScaleUpRate": 2}),
}
UTILISATIONS = (1.4, 1.3, 1.2, 1.1, *(percent / 100 for percent in range(100, 0, -5)))


def cheapest(trials):
    """Of (name, result) pairs, the cheapest that meets the goal, or None."""
    return min((it for it in trials if it[1].late_fraction <= GOAL), key=lambda it: it[1].pod_seconds, default=None)


class LostError(Exception):
    pass


class Contender:
    """Ends a run as soon as it is certain to miss the goal, or to cost more than the best so far."""

    def __init__(self, policy, *, late, cost):
        self._policy, self._late_left, self._cost_left = policy, late, cost
        self._arrived = self._judged = self._replicas = 0

    def tick(self, second, *, current, ready, now):
        # Whoever came before this second and still waits is late. The queue is first come, first served.
        started = self._arrived + second.arrived - second.waiting
        self._late_left -= max(0, self._arrived - max(started, self._judged))
        self._judged, self._arrived = self._arrived, self._arrived + second.arrived
        self._cost_left -= self._replicas
        self._replicas = current  # A second late, since the last second is not paid for in full.
        if self._late_left < 0 or self._cost_left < 0:
            raise LostError
        return self._policy.tick(second, current=current, ready=ready, now=now)


def best_peer(trace, pods, utilisations=UTILISATIONS):
    best = None
    for share, metric, (name, (strategy, behavior)) in itertools.product(utilisations, METRICS, PEERS.items()):
        policy = policy_of(in_flight(strategy, round(share * pods.slots, 6), metric, behavior=behavior), trace, pods)
        contender = Contender(policy, late=GOAL * len(trace), cost=best[1].pod_seconds if best else math.inf)
        with contextlib.suppress(LostError):
            best = cheapest(filter(None, (best, (f"{name} at {share:.0%} of {metric}", run(contender, trace, pods)))))
    return best


class Script:
    def __init__(self, replicas):
        self._replicas = replicas

    def tick(self, second, *, current, ready, now):
        return int(self._replicas[min(now, len(self._replicas) - 1)])


def clairvoyant(trace, pods):
    """The cheapest of some schedules that read the coming load, and ask for each pod one start-up time ahead."""
    offered, ahead = trace.offered_load(), math.ceil(pods.startup) + 1

    def trials():
        for seconds in 1, 3, 9, 27, 81:
            smooth = np.convolve(offered, np.ones(seconds) / seconds, mode="same")
            coming = sliding_window_view(np.pad(smooth, (0, ahead)), ahead).max(axis=1)
            for factor in np.arange(0.6, 1.6, 0.05):
                replicas = np.maximum(1, np.ceil(coming * factor / pods.slots))
                yield f"{factor:.2f} times the {seconds} s mean", run(Script(replicas), trace, pods)

    return cheapest(trials())

"""Measuring the offered load, which is what the pods were asked to do whether or not there were enough of them."""

import math

from upswell.scaling.flow import Flow

MEMORY_SECONDS = 3600
"""Late requests, costs and bursts fade from memory by a factor of e in this time."""
PRESENT_SECONDS, RECENT_SECONDS, AVERAGE_SECONDS = 2, 10, 60
"""The lengths of the moving averages."""
_SERVICE_SAMPLE = 30
"""The service time is the mean of about so many requests, or of RECENT_SECONDS if that holds more."""
_GAUGE_SECONDS = 4
"""Where no requests are counted, the offered load returns to the gauge in this time."""
_LONGEST_GUESS = 600
"""The longest service time that is inferred from a gauge alone."""


class Demand:
    """The offered load, the service time and the share of late requests, estimated from one Flow a second."""

    def __init__(self, earlier: "Demand | None" = None) -> None:
        """Of `earlier`, only the service time is kept."""
        self.seconds = 0
        self.offered = 0.0
        """The requests that would be running now if none had ever had to wait."""
        self.present = self.recent = self.average = 0.0
        """Moving averages of `offered`."""
        self.running = self.waiting = self.arrived = self.arrived_before = 0.0
        self.turnover = 0.0
        """The requests that one busy slot finished in the last second."""
        self.requests = self._late_requests = self._arrival_rate = 0.0
        self._busy, self._finished = earlier.service_seconds if earlier else 1.0, 1.0
        self._ever_finished: float = earlier._ever_finished if earlier else 0
        self._gauge = GaugeServiceTime()

    @property
    def service_seconds(self) -> float:
        """Little's law over the running requests alone, so that a queue does not lengthen it."""
        return max(self._busy / self._finished, 1e-6)

    @property
    def certainty(self) -> float:
        """How well the service time is known: 0 before any request has finished, and 1 after enough have."""
        return min(1, self._ever_finished / _SERVICE_SAMPLE)

    @property
    def expected(self) -> float:
        """The present load, or what the present arrivals will come to. `offered` lags a rise by a service time."""
        # A batch that came all at once is no rate, and will never be more than itself.
        most = self.running + self.waiting + min(self.arrived, self.arrived_before) * self.service_seconds
        load = min(self._arrival_rate * self.service_seconds, most)
        return max(self.present, (load - math.sqrt(load)) * self.certainty)

    @property
    def mean(self) -> float:
        """The average, or less if the load has fallen since."""
        return min(self.recent, self.average)

    @property
    def is_late(self) -> bool:
        """A first-come queue that is longer than this second's arrivals holds a request from before it."""
        return self.waiting > self.arrived

    @property
    def late_fraction(self) -> float:
        return self._late_requests / max(1, self.requests)

    def observe(self, flow: Flow, *, ready: int, target: float) -> None:
        unfinished = flow.unfinished
        running = flow.running if flow.shows_queue else min(flow.running, ready * target)
        if not self.seconds:
            self.running, self.waiting, self.offered = running, unfinished - running, running
        arrived, finished = self._balance(flow, running, growth=unfinished - self.running - self.waiting)

        kept = 1 - min(finished / _SERVICE_SAMPLE, 1 / RECENT_SECONDS)
        self._busy, self._finished = self._busy * kept + self.running, self._finished * kept + finished
        self._ever_finished += finished
        self.arrived_before, self.arrived = self.arrived, arrived
        self.running, self.waiting = running, unfinished - running
        self.seconds += 1
        # Arrivals that are guessed from a gauge are too noisy to give a rate.
        self._arrival_rate += (arrived * flow.is_counted - self._arrival_rate) / max(1, self.service_seconds / 2)
        # One extra slot at the usual pace keeps the ratio sane when next to nothing runs.
        self.turnover = (finished + 1 / self.service_seconds) / (running + 1)
        self.offered = min((self.offered + arrived) / (1 + self.turnover), unfinished + arrived)
        if not flow.is_counted and (flow.shows_queue or not self.waiting):
            # With no queue the gauge is the load, and better known than anything estimated from it. An engine that
            # counts no requests, as llama.cpp, shows nothing of the arrivals once its batch is full, but for its queue.
            self.offered += (unfinished - self.offered) / _GAUGE_SECONDS
        self.present += (self.offered - self.present) / min(self.seconds, PRESENT_SECONDS)
        self.recent += (self.offered - self.recent) / min(self.seconds, RECENT_SECONDS)
        self.average += (self.offered - self.average) / min(self.seconds, AVERAGE_SECONDS)

        kept = 1 - 1 / MEMORY_SECONDS
        self.requests = self.requests * kept + arrived
        self._late_requests = self._late_requests * kept + self.is_late * self.arrived_before

    def _balance(self, flow: Flow, running: float, *, growth: float) -> tuple[float, float]:
        """Arrived and finished, such that they explain the growth. A request that vanishes has finished."""
        self._gauge.observe(running, growth, self.seconds)
        if flow.arrived is not None:
            arrived = flow.arrived
        elif flow.finished is not None:
            arrived = growth + flow.finished
        else:
            arrived = growth + running / self._gauge.service_seconds
        arrived = max(0, growth, arrived)
        return arrived, arrived - growth


class GaugeServiceTime:
    """Estimates the service time from how much a gauge fluctuates, for a source that counts no requests.

    With r random arrivals a second and as many departures, the gauge's growth has a variance of 2 r, and the change
    of its growth, which no steady rise affects, of 4 r. Traffic that is more even than that reads as slower requests.
    """

    def __init__(self) -> None:
        self._growth = self._running = self._rate = 0.0

    @property
    def service_seconds(self) -> float:
        return min(max(self._running / self._rate, 1), _LONGEST_GUESS) if self._rate > 1e-9 else _LONGEST_GUESS

    def observe(self, running: float, growth: float, seconds: int) -> None:
        if running:
            weight = 1 / min(seconds + 1, AVERAGE_SECONDS)
            self._running += (running - self._running) * weight
            # The edge of a burst is not chance, and counts for no more than requests of a second would.
            self._rate += (min((growth - self._growth) ** 2 / 4, 4 * running) - self._rate) * weight
        self._growth = growth

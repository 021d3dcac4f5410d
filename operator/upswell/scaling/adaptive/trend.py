"""Where a rising load will be when a pod that is asked for now is ready."""

import math

from upswell.scaling.adaptive import tuned
from upswell.scaling.adaptive.demand import Demand


class Trend:
    """On a ramp an average lags by its own length, and so does an average of that average. The gap is the slope."""

    def __init__(self) -> None:
        self._growth = 0.0
        """In slots a second. A rise that chance explains, or that is over, is none."""
        self._once = self._twice = 0.0

    def observe(self, demand: Demand, *, present: float, recent: float, startup: float) -> None:
        if demand.seconds < tuned.TREND_BEGINS_SECONDS:
            self._once = self._twice = recent
            return
        length = max(tuned.TREND_SECONDS, startup / 2)
        self._once += (demand.offered - self._once) / length
        self._twice += (self._once - self._twice) / length
        chance = tuned.TREND_DEVIATIONS * math.sqrt(self._once * min(demand.service_seconds / length, 1) / 2)
        rise = min(self._once, recent, present) - self._twice
        self._growth = tuned.TREND_CAUTION * max(0, min(rise, 2 * (rise - chance))) / length

    def ahead(self, *, mean: float, recent: float, startup: float) -> float:
        """`mean` lags a ramp by its own length. After a step it catches up, and `recent` shows that it has."""
        return min(mean + self._growth * (tuned.MEAN_SECONDS + startup), recent + self._growth * startup, 2 * mean)

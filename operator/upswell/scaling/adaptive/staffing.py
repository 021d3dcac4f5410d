"""How many slots a load needs, for the share of the allowed lateness that is `spent`."""

import math

from upswell.scaling.adaptive import tuned


def for_random_arrivals(
    mean: float, *, service_seconds: float, unevenness: float, pod_slots: float, goal: float, spent: float
) -> float:
    """Erlang's slots, less what rounding up gives back. Hindsight over a lucky stretch settles for fewer."""
    # At z deviations above the mean, about exp(-1.2 z - 0.3 z^2) of the requests wait (Halfin and Whitt).
    # Of those, exp(-z * deviation / service time) wait for over a second.
    deviation = math.sqrt(mean)
    slope = 1.2 + deviation / service_seconds
    allowed = min(1, goal * tuned.ERLANG_SLACK ** (1 - spent))
    z = (math.sqrt(slope**2 - 1.2 * math.log(allowed)) - slope) / 0.6
    z += tuned.LONG_REQUEST_DEVIATIONS * service_seconds / (service_seconds + tuned.LONG_REQUEST_SECONDS)
    slots = mean + z * deviation + tuned.SMALL_LOAD_SLOTS * min(1, deviation) * min(1, unevenness)
    return slots - tuned.ERLANG_ROUNDING * _one_pod(pod_slots, deviation)


def steered(slots: float, *, pod_slots: float, spent: float) -> float:
    """A plan's slots, with a margin that grows as the allowance is used, less what rounding up gives back."""
    deviation = math.sqrt(slots)
    margin = tuned.STEERING_DEVIATIONS * (spent - tuned.AIMED_SPENDING) * deviation
    return max(0, slots + margin - tuned.PLAN_ROUNDING * _one_pod(pod_slots, deviation))


def least_kept(mean: float, *, pod_slots: float) -> float:
    """A pod is ordered when the mean needs it. Were it to go at the same load, it would come and go."""
    return mean + tuned.HEADROOM * min(pod_slots, math.sqrt(mean))


def without_a_sliver(slots: float, *, pods: int, pod_slots: float, spent: float) -> float:
    """A need that only grazes the next pod is mostly gone before that pod would be ready."""
    sliver = tuned.SLIVER * (1 - spent) * min(pod_slots, math.sqrt(slots))
    return min(slots, max(pods * pod_slots, slots - sliver))


def _one_pod(pod_slots: float, deviation: float) -> float:
    """Of a pod that dwarfs the load, only as much as the load could reach."""
    return min(pod_slots, 3 * deviation)

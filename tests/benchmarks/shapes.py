"""Adaptive with its defaults, beside the best peer in hindsight, on generated traces. An argument is the seed."""

import json
import math
import sys
from statistics import geometric_mean

from benchmarks.hindsight import GOAL, best_peer
from support.traces import in_flight, shapes
from upswell.simulation.run import Pods, simulate

UTILISATIONS = (1.2, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.2, 0.1)


def main():
    late, ratios = [], []
    for name, (trace, slots) in shapes(int(sys.argv[1]) if sys.argv[1:] else 41).items():
        initial = math.ceil(1.3 * trace.offered_load()[30:120].mean() / slots)
        for startup in 5, 30, 120:
            pods = Pods(slots=slots, startup=startup, initial=initial)
            adaptive = simulate(in_flight(target=slots), trace, pods)
            late.append(adaptive.late_fraction)
            against = "no peer meets the goal"
            if peer := best_peer(trace, pods, utilisations=UTILISATIONS):
                ratios.append(adaptive.pod_seconds / peer[1].pod_seconds)
                against = f"{ratios[-1]:.2f} of {peer[0].partition(' of ')[0]}"
            print(f"{name:24}{startup:4} s {late[-1]:7.1%} late {adaptive.mean_pods:6.1f} pods  {against}", flush=True)
    figures = {"worst_late_fraction": max(late), "worst_cost_ratio": max(ratios)}
    figures |= {"mean_cost_ratio": geometric_mean(ratios), "cases": len(late), "met": sum(it <= GOAL for it in late)}
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()

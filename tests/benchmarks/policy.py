"""Adaptive with its defaults, beside the best KPA, APA or HPA that hindsight can find, on two production traces."""

import json
import sys
from statistics import geometric_mean

from benchmarks.hindsight import GOAL, best_peer, clairvoyant
from support.shared import FOLDER
from support.traces import in_flight, read_path
from upswell.simulation.alternatives import smallest_fixed_fleet
from upswell.simulation.run import Pods, simulate, simulate_fixed

SLOTS = 4


def show(name, result):
    print(f"  {name:66}{result.mean_pods:6.2f} pods {result.late_fraction:7.2%} late", flush=True)


def run_case(name, trace, pods, fleet):
    print(f"{name}, start-up {pods.startup} s, {pods.initial} ready at first")
    adaptive = simulate(in_flight(target=SLOTS), trace, pods)
    show("Adaptive", adaptive)
    peer_name, peer = best_peer(trace, pods)
    show(f"best peer: {peer_name}", peer)
    show("best fixed fleet", simulate_fixed(fleet, trace, SLOTS))
    if foresight := clairvoyant(trace, pods):
        show(f"clairvoyant: {foresight[0]}", foresight[1])
    print(f"  {'the work alone':66}{trace.durations.sum() / SLOTS / adaptive.seconds:6.2f} pods")
    print(f"  cost ratio {(ratio := adaptive.pod_seconds / peer.pod_seconds):.3f}")
    return adaptive.late_fraction, ratio


def summary(cases):
    late, ratios = zip(*cases, strict=True)
    figures = {"worst_late_fraction": max(late), "worst_cost_ratio": max(ratios)}
    return {name: round(value, 4) for name, value in (figures | {"mean_cost_ratio": geometric_mean(ratios)}).items()}


def main():
    warm, cold = [], []
    for name in "code", "conv":
        if not (path := FOLDER / f"traces/AzureLLMInferenceTrace_{name}.csv").exists():
            sys.exit(f"{path} is missing: point UPSWELL_SHARED at a folder that has it")
        trace = read_path(path)
        fleet = smallest_fixed_fleet(trace, SLOTS, GOAL, most=400)
        for startup in 2, 60:
            # A service that is already running is the harder case: from one pod, the peers over-order.
            warm.append(run_case(name, trace, Pods(slots=SLOTS, startup=startup, initial=fleet), fleet))
            cold.append(run_case(name, trace, Pods(slots=SLOTS, startup=startup, initial=1), fleet))
    print(json.dumps(summary(warm) | {"from_one_pod": summary(cold)}))


if __name__ == "__main__":
    main()

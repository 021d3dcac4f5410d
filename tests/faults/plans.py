"""Which faults strike together, and for how long. A round maps each of its faults to its seconds."""

import random

from faults import kinds

SHORT = (
    {kinds.stall_watches: 6, kinds.hang_metrics: 2, kinds.step_clock: 1},
    {kinds.inject_429s: 5, kinds.inject_500s: 5, kinds.cut_watches: 4},
    {kinds.compact_etcd: 4},
    {kinds.freeze_leader_until_replaced: 0},
    {kinds.restart_api_server: 0, kinds.kill_leader: 0},
)
_OF_THE_LEADER = kinds.kill_leader, kinds.freeze_leader, kinds.freeze_leader_until_replaced
KINDS = (*(kind for faults in SHORT for kind in faults), kinds.freeze_leader)


def endless(seed):
    """Every kind comes once before any comes again, alone or with one or two others."""
    dice = random.Random(seed)
    while True:
        deck = dice.sample(KINDS, len(KINDS))
        while deck:
            faults, size = {}, dice.choice([1, 2, 3, 3])
            while deck and len(faults) < size and sum(it in _OF_THE_LEADER for it in (*faults, deck[-1])) < 2:
                faults[deck.pop()] = dice.choice([2, 4, 8, 12, 24])
            yield faults

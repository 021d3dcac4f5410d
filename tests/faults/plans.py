"""Which faults strike together, and for how long. A round maps each of its faults to its seconds."""

import random

from faults import kinds

SHORT = (
    {kinds.stall_watches: 6, kinds.hang_metrics: 2, kinds.step_clock: 1},
    {kinds.inject_429s: 5, kinds.inject_500s: 5, kinds.cut_watches: 4},
    {kinds.compact_etcd: 4, kinds.stop_replica: 0, kinds.add_replica: 0},
    {kinds.freeze_leader_until_replaced: 0, kinds.kill_replica: 0},
    {kinds.restart_api_server: 0, kinds.kill_leader: 0, kinds.freeze_replica: 8},
)
OF_THE_LEADER = kinds.kill_leader, kinds.freeze_leader, kinds.freeze_leader_until_replaced
_OF_A_REPLICA = *OF_THE_LEADER, kinds.kill_replica, kinds.stop_replica, kinds.freeze_replica
KINDS = (*(kind for faults in SHORT for kind in faults), kinds.freeze_leader)


def endless(seed):
    """Every kind comes once before any comes again, with up to four others. One replica is always spared."""
    dice = random.Random(seed)
    while True:
        deck = dice.sample(KINDS, len(KINDS))
        while deck:
            faults, size = {}, dice.choice([2, 3, 4, 5, 5])
            for kind in list(deck):
                if len(faults) < size and _go_together([*faults, kind]):
                    deck.remove(kind)
                    faults[kind] = dice.choice([2, 4, 8, 12, 24])
            yield faults


def _go_together(faults):
    if {kinds.add_replica, kinds.restart_api_server} <= {*faults}:
        return False  # Outside a cluster, an operator that finds no API server exits.
    return sum(it in OF_THE_LEADER for it in faults) <= 1 and sum(it in _OF_A_REPLICA for it in faults) <= 2

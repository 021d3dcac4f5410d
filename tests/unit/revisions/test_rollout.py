import math
import random
from types import SimpleNamespace

import pytest

from support.rollouts import World
from upswell.control.revisions import status


def test_eight_pods_move_in_steps_of_a_quarter_and_never_pass_ten():
    world = World(need=8)
    world.ship("v2")
    world.settle()
    assert [split["v2"] for split in world.splits] == [5, 25, 50, 75, 100]
    assert (world.peak, world.counts, world.stored.previous, world.longest_hold) == (10, {"v2": 8}, "v1", 0)


def test_a_split_stays_where_it_is_asked_and_goes_on_from_there():
    world = World(need=8)
    world.ship("v2", {"v1": 90, "v2": 10})
    world.settle()
    assert (world.stored.traffic, world.counts) == ({"v1": 90, "v2": 10}, {"v1": 8, "v2": 1})
    world.wanted = {"v2": 100}
    world.settle()
    assert (world.counts, world.peak) == ({"v2": 8}, 10)


def test_a_new_revision_at_no_traffic_starts_once_and_stops():
    world = World(need=2)
    world.ship("v2", {"v1": 100})
    world.settle()
    world.run(5)
    assert (world.stored.records["v2"].started, world.peak, world.counts, world.splits) == (True, 3, {"v1": 2}, [])


def test_an_idle_service_moves_as_soon_as_one_pod_is_ready():
    world = World(need=0, rps=0)
    world.ship("v2")
    assert world.settle() < 15
    assert (world.splits, world.peak) == ([{"v2": 100}], 1)


def test_a_revision_that_crashes_gets_nothing_and_keeps_one_pod_until_it_works():
    world = World(need=8)
    world.ship("v2", crashes=True)
    world.run(60)
    assert (world.splits, world.counts, world.plan.failing) == ([], {"v1": 8, "v2": 1}, {"v2": "CrashLoopBackOff"})
    world.versions["v2"].crashes = False
    world.settle()
    assert world.counts == {"v2": 8}


def test_a_revision_that_is_never_ready_fails_at_the_deadline():
    world = World(need=4, progressDeadline="1m")
    world.ship("v2", startup=math.inf)
    world.run(55)
    assert not world.plan.failing
    world.run(10)
    assert (world.plan.failing, world.splits) == ({"v2": "no pod is ready after the progressDeadline of 1m"}, [])


@pytest.mark.parametrize(("rps", "step"), [(1000, 5), (100, 5), (5, 14), (0.5, 25)])
def test_a_revision_that_fails_its_requests_loses_them_at_its_first_step(rps, step):
    world = World(need=4, rps=rps)
    world.run(60)
    world.ship("v2", failure_rate=1)
    world.settle()
    assert [split.get("v2", 0) for split in world.splits] == [pytest.approx(step, abs=1), 0]
    assert world.failed["v2"] <= max(7, rps * 0.05)
    assert "requests failed, against 0 of" in world.rejection("v2")
    world.run(100)
    assert (world.counts, len(world.splits)) == ({"v1": 4}, 2)


def test_if_both_fail_the_new_one_is_not_blamed():
    world = World(need=4)
    world.versions["v1"].failure_rate = 1
    world.ship("v2", failure_rate=1)
    world.settle()
    assert (world.stored.traffic, world.rejection("v2")) == ({"v2": 100}, None)


def test_a_rejection_outlives_a_leader_and_ends_when_it_is_overruled_or_asked_for_anew():
    world = World(need=2)
    world.ship("v2", failure_rate=1)
    world.settle()
    world.new_leader()
    world.run(60)
    assert len(world.splits) == 2
    world.wanted = {"v1": 100}
    world.run(2)
    world.wanted = {"v2": 100}
    world.settle()
    assert (len(world.splits), bool(world.rejection("v2"))) == (4, True)
    world.spec = world.spec.model_copy(update={"auto_rollback": False})
    world.settle()
    assert world.stored.traffic == {"v2": 100}


@pytest.mark.parametrize(
    ("failure_rate", "auto_rollback", "at_last"), [(0, True, "v2"), (1, True, "v1"), (1, False, "v2")]
)
def test_a_new_owner_goes_on_with_a_move_under_the_stored_settings_while_the_spec_is_invalid(
    failure_rate, auto_rollback, at_last
):
    world = World(need=8, maxSurge=1, swapAfter="1m30s", autoRollback=auto_rollback)
    world.ship("v2", failure_rate=failure_rate)
    while not world.splits:
        world.tick()
    world.new_leader()
    valid, world.wanted = world.spec, None
    world.spec = status.read_settings(SimpleNamespace(status=status.settings_fields(valid)))
    assert world.spec == valid
    world.settle()
    assert (world.stored.traffic, world.peak) == ({at_last: 100}, 9)


def test_a_canary_that_begins_to_fail_much_later_is_still_rejected():
    world = World(need=4)
    world.ship("v2", {"v1": 50, "v2": 50})
    world.settle()
    world.run(600)
    world.versions["v2"].failure_rate = 1
    world.run(2)
    assert world.stored.traffic == {"v1": 100}
    world.settle()
    assert world.counts == {"v1": 4}


def test_the_only_revision_keeps_its_traffic_when_it_crashes():
    world = World(need=1)
    world.ship("v2")
    world.settle()
    world.versions["v2"].crashes = True
    world.run(60)
    assert (world.stored.traffic, list(world.plan.failing), world.counts) == ({"v2": 100}, ["v2"], {"v2": 1})


def test_with_no_spare_gpu_pods_are_swapped_one_at_a_time():
    world, fewest = World(need=8, gpus=8), []
    world.ship("v2")
    world.settle(each=lambda: fewest.append(sum(it.ready(world.now) for it in world.versions.values())))
    assert (world.counts, min(fewest), world.longest_hold) == ({"v2": 8}, 7, 0)


def test_with_one_gpu_requests_are_held_through_the_swap():
    world = World(need=1, gpus=1)
    world.ship("v2", startup=30)
    world.settle()
    assert (world.splits, world.counts) == ([{"v2": 100}], {"v2": 1})
    assert 30 < world.longest_hold < 35


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ({"crashes": True}, "CrashLoopBackOff, and its room was needed"),
        ({"startup": math.inf}, "it was not ready in time for the held requests"),
        ({"gpus": 2}, "no room even after old pods made way"),
        ({"failure_rate": 1}, "for the revision that it replaced"),
    ],
)
def test_a_bad_revision_gives_the_only_gpu_back_in_time(version, cause):
    world = World(need=1, gpus=1)
    world.run(60)
    world.ship("v2", **version)
    world.settle()
    world.run(30)
    assert cause in world.rejection("v2")
    assert (world.stored.traffic, world.counts, world.versions["v1"].held) == ({"v1": 100}, {"v1": 1}, 0)
    assert world.longest_hold < 170


def test_a_pod_that_fits_nowhere_costs_two_old_pods_for_a_while_and_no_more():
    world, fewest = World(need=8, gpus=8), []
    world.ship("v2", gpus=100)
    world.settle(each=lambda: fewest.append(world.counts["v1"]))
    assert (min(fewest), world.counts, bool(world.rejection("v2"))) == (6, {"v1": 8}, True)


def test_one_gpu_is_not_taken_for_a_split_that_needs_two():
    world = World(need=1, gpus=1)
    world.ship("v2", {"v1": 90, "v2": 10})
    world.run(300)
    assert (world.longest_hold, world.splits) == (0, [])
    assert world.plan.waiting_for == "v2 to have 1 ready pod: Insufficient gpu"


def test_a_load_that_grows_during_a_move_is_followed():
    world = World(need=4)
    world.ship("v2", startup=30)
    world.run(50)
    world.need = 16
    world.run(10)
    assert sum(world.counts.values()) >= 16
    counts = []
    world.settle(each=lambda: counts.append(sum(world.counts.values())))
    assert (max(counts), world.counts) == (20, {"v2": 16})


def history(world, seconds):
    """The counts at every second."""
    return [world.run(1) or world.counts for _ in range(seconds)]


@pytest.mark.parametrize("seed", range(5))
def test_noise_in_the_load_moves_neither_traffic_nor_pods_to_and_fro(seed):
    world, rng = World(need=8), random.Random(seed)
    world.noise = lambda: rng.uniform(0.7, 1.3)
    world.run(60)
    world.ship("v2", startup=20)
    counts = [it.get("v2", 0) for it in history(world, 200) if "v1" in it]
    weights = [split["v2"] for split in world.splits]
    assert (counts, weights, weights[-1]) == (sorted(counts), sorted(weights), 100)


def test_a_split_that_is_at_max_replicas_loses_no_pod_when_its_weights_change():
    world = World(need=12, most=4)
    world.ship("v2", {"v1": 50, "v2": 50})
    world.settle()
    world.run(5)
    world.wanted = {"v1": 40, "v2": 60}
    assert all(counts == {"v1": 4, "v2": 4} for counts in history(world, 30))
    assert (world.stored.traffic, world.stored.move) == (world.wanted, None)


def test_min_replicas_holds_for_a_revision_that_keeps_traffic_and_is_not_mistaken_for_load():
    world = World(need=1, least=4)
    world.ship("v2", {"v1": 50, "v2": 50})
    assert min(counts["v1"] for counts in history(world, 60)) == 4
    assert (world.stored.traffic, world.counts) == (world.wanted, {"v1": 4, "v2": 4})
    world.wanted = {"v2": 100}
    assert max(counts["v2"] for counts in history(world, 60)) == 4


def test_a_load_that_grows_is_followed_with_no_surge_too():
    world = World(need=4, maxSurge=0)
    world.ship("v2", startup=60)
    world.run(20)
    world.need = 16
    world.run(10)
    assert sum(world.counts.values()) == 16
    while "v1" in world.stored.traffic:
        assert world.peak == 16
        assert world.now < 1500
        world.tick()


def test_an_external_source_sizes_a_move_but_not_a_revision_that_has_only_a_tag():
    world = World(need=4)
    world.is_external, world.tagged = True, ["v1"]
    world.ship("v2", startup=30)
    world.run(50)
    world.need = 16
    world.run(10)
    assert sum(world.counts.values()) >= 16
    world.settle()
    assert world.counts == {"v1": 1, "v2": 16}


@pytest.mark.parametrize(("is_known", "counts"), [(True, {"v2": 2}), (False, {"v1": 6, "v2": 4})])
def test_a_move_that_is_stuck_follows_a_falling_load_only_if_that_is_known(is_known, counts):
    world = World(need=8)
    world.ship("v2")
    while world.stored.traffic.get("v2") != 25:
        world.tick()
    world.versions["v2"].pods, world.versions["v2"].startup = [-math.inf] * 2, 1e9
    world.run(60)
    world.need, world.is_load_known = 2, is_known
    world.run(700)
    assert world.counts == counts


def test_an_outage_that_both_share_costs_no_pods_though_one_notices_it_first():
    world, seen = World(need=8), []
    world.ship("v2", {"v1": 90, "v2": 10})
    world.settle()
    splits = list(world.splits)
    for name, crashes, seconds in ("v1", True, 10), ("v2", True, 60), ("v2", False, 10), ("v1", False, 10):
        world.versions[name].crashes = crashes
        seen += history(world, seconds)
    assert all(counts == {"v1": 8, "v2": 1} for counts in seen)
    assert world.splits == splits
    world.versions["v1"].crashes = True
    world.run(20)
    assert world.stored.traffic == {"v2": 100}


def test_a_slow_fix_is_not_given_up_for_the_crashing_revision_that_had_the_only_gpu():
    world = World(need=1, gpus=1)
    world.versions["v1"].crashes = True
    world.ship("v2", startup=300)
    world.settle()
    assert (world.stored.traffic, world.rejection("v2")) == ({"v2": 100}, None)


def test_a_tag_does_not_let_a_rejected_revision_keep_the_only_gpu():
    world = World(need=1, gpus=1)
    world.tagged = ["v2"]
    world.ship("v2", crashes=True)
    world.run(60)
    assert (world.counts, world.versions["v1"].held) == ({"v1": 1}, 0)


@pytest.mark.parametrize("wanted", [{"v1": 100}, {"v2": 100}])
def test_a_revision_that_wakes_gets_the_only_gpu_back_from_one_that_never_starts(wanted):
    world = World(need=0, rps=0, gpus=1)
    world.ship("v2", wanted, startup=math.inf)
    world.run(20)
    world.need, world.rps = 1, 10
    world.run(200)
    assert world.versions["v1"].held == 0
    assert world.longest_hold < 170


@pytest.mark.parametrize(("need", "surge"), [(0, "25%"), (0, 0), (1, "25%"), (2, "25%")])
def test_a_split_that_has_more_revisions_than_the_load_needs_pods_moves_on_and_holds_no_request(need, surge):
    world = World(need=need, rps=100 * need, maxSurge=surge)
    for name, wanted in ("v2", {"v1": 50, "v2": 50}), ("v3", {"v1": 40, "v2": 30, "v3": 30}), ("v4", {"v4": 100}):
        world.ship(name, wanted)
        world.settle()
        world.run(5)
    assert (world.stored.traffic, world.longest_hold) == ({"v4": 100}, 0)


@pytest.mark.parametrize("pods", [1, 4])
def test_under_a_quota_the_new_pod_starts_as_soon_as_a_slow_old_one_has_gone(pods):
    world = World(need=pods, gpus=pods)
    world.is_quota, world.stop_seconds = True, 58
    world.ship("v2")
    assert world.settle() < 25 + 75 * pods
    assert (world.stored.traffic, world.rejection("v2")) == ({"v2": 100}, None)


def random_split(rng, names):
    chosen = rng.sample(names, rng.randint(1, len(names)))
    cuts = sorted(rng.sample(range(1, 100), len(chosen) - 1))
    return {name: end - start for name, start, end in zip(chosen, [0, *cuts], [*cuts, 100], strict=True)}


@pytest.mark.parametrize("seed", range(150))
def test_every_move_ends_within_the_surge_through_edits_and_changes_of_leader(seed):
    rng = random.Random(seed)
    need, surge = rng.choice([1, 2, 3, 5, 8, 13, 40, 150]), rng.choice([0, 1, 3, "10%", "25%", "100%"])
    surge = "10%" if need > 40 and isinstance(surge, int) else surge  # One pod at a time would only be slow.
    gpus = rng.choice([math.inf, math.inf, need + 2, need + 3])
    world = World(need=need, gpus=gpus, maxSurge=surge)
    for name in "v2", "v3":
        world.ship(name, random_split(rng, [*world.versions, name]), startup=rng.choice([1, 5]))
        for _ in range(rng.randint(0, 3)):
            world.run(rng.uniform(1, 30))
            if rng.random() < 0.5:
                world.new_leader()
            else:
                world.wanted = random_split(rng, list(world.versions))
    world.settle(limit=3000)
    assert (world.stored.traffic, world.stored.move) == (world.wanted, None)
    assert not any(record.rejected and record.started for record in world.stored.records.values())
    # Each of three revisions rounds its share up, and a new one at 0% is started once.
    assert world.peak <= need + max(world.spec.surge_for(need), 2) + 2


def test_the_revision_that_served_last_keeps_one_pod_for_standby_and_a_rollback_starts_from_it():
    world = World(need=4)
    world.has_standby = True
    world.ship("v2")
    world.settle()
    assert (world.counts, world.peak) == ({"v1": 1, "v2": 4}, 5)

    world.wanted, before = {"v1": 100}, len(world.splits)
    world.run(2)
    assert len(world.splits) > before
    world.settle()
    world.ship("v3")
    world.settle()
    assert world.counts == {"v1": 1, "v3": 4}


@pytest.mark.parametrize("gpus", [1, 4])
def test_standby_takes_no_room_that_a_new_revision_needs(gpus):
    world = World(need=gpus, gpus=gpus)
    world.has_standby = True
    world.ship("v2")
    world.settle()
    assert world.counts == {"v2": gpus}


def test_a_rejected_revision_is_not_kept_on_standby():
    world = World(need=2)
    world.has_standby = True
    world.ship("v2", failure_rate=1)
    world.run(120)
    assert (bool(world.rejection("v2")), world.counts) == (True, {"v1": 2})

"""Two replicas take turns at the nodes' room, through a real Lease."""

import asyncio
import contextlib

from support.cluster import eventually
from upswell.control.sharding.leases import Leases
from upswell.control.sharding.lock import LeaseLock
from upswell.control.sharding.membership import Membership


class Pods:
    """A watch of pods that the test moves by hand."""

    def __init__(self):
        self.version, self.awaits_own_pods, self.lists = 0, False, 0

    def has_reached(self, version):
        return self.version >= version

    async def reserve_bound_pods(self):
        self.lists += 1


@contextlib.asynccontextmanager
async def two_replicas(kube, namespace):
    async with asyncio.TaskGroup() as tasks:
        replicas, running = [], []
        for _ in range(2):
            membership = Membership(leases := Leases(kube, namespace, "upswell"), 4, ())
            replicas.append((lock := LeaseLock(leases, membership, "placement"), pods := Pods(), membership))
            running += map(tasks.create_task, (leases.watch.run(), membership.run(), lock.run(pods)))
        await eventually(lambda: all(len(it.members()) == 2 and not lock.held for lock, _, it in replicas))
        yield [it[:2] for it in replicas]
        for task in running:
            task.cancel()


async def test_the_next_holder_first_sees_all_that_the_last_one_saw(kube, namespace):
    async with two_replicas(kube, namespace) as ((first, first_pods), (second, second_pods)):
        with second.wanted():
            assert await second.wait(30)
            second_pods.version = 7
            first.want("a wake-up")
            assert not await first.wait(0.3)
        await eventually(lambda: not second.held)
        assert not await first.wait(0.3)
        first_pods.version = 7
        assert await first.wait(30)
        assert first_pods.lists == 0


async def test_a_holder_whose_watch_is_broken_lets_go_and_the_next_lists_the_bound_pods(kube, namespace):
    async with two_replicas(kube, namespace) as ((first, first_pods), (second, second_pods)):
        with first.wanted():
            assert await first.wait(30)
            first_pods.awaits_own_pods = True
        with second.wanted():
            assert await second.wait(30)
        assert second_pods.lists == 1

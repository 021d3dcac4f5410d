"""An activator with links to several replicas."""

from time import monotonic

from upswell.activation.subset import SubsetSize
from upswell.activator.owners import Link, Owners
from upswell.activator.routes import RouteTable
from upswell.link.messages import Disown, Grant, Peers, Port, ReplicaAddress, Retire, Route, RoutedPod, SetRoute, Synced


class Replica:
    def __init__(self, owners, name, epoch):
        self.name, self.epoch, self.sent, self.reported = name, epoch, [], set()
        self._owners, self.link = owners, Link(self, name)
        owners.attach(self.link)

    def send(self, report):
        self.reported = self.reported - {*report.dropped} | {it.id for it in report.routes}

    def say(self, message):
        self._owners.apply(self.link, message)

    def publish(self):
        self.say(
            SetRoute(
                1,
                Route(
                    "id", self.name, (Port("web", 0),), (RoutedPod("pod", "192.0.2.1", {"web": 80}),), max_concurrency=4
                ),
                epoch=self.epoch,
            )
        )


def activator():
    table = RouteTable("127.0.0.1", linger_seconds=1, sockets=1000)
    owners = Owners(table)
    return table, owners, Replica(owners, "former", 5), Replica(owners, "later", 9)


def peers(*names):
    return Peers(tuple(ReplicaAddress(name, "192.0.2.9", 9000) for name in names))


def following(table):
    return table.entries["id"].throttler.route.name


async def test_a_former_owner_is_ignored_even_while_its_successors_link_is_down():
    table, owners, former, later = activator()
    former.publish()
    table.reporter.report()
    later.publish()
    later.say(Grant(1, "id", {"pod": 1}))
    for message in Grant(7, "id", {"pod": 4}), Retire("id"):
        former.say(message)
    former.publish()
    table.reporter.report()
    entry = table.entries["id"]
    assert (following(table), entry.throttler.slots, entry.retiring_since) == ("later", {"pod": 1}, None)
    assert (former.reported, later.reported) == (set(), {"id"})

    owners.detach(later.link)
    former.publish()
    owners.sweep(monotonic())
    assert following(table) == "later"


async def test_a_disowned_route_is_reported_to_all_and_goes_to_whoever_has_asked():
    table, _, former, later = activator()
    later.publish()
    later.say(Disown("id"))
    table.reporter.report()
    assert (former.reported, later.reported) == ({"id"}, {"id"})
    later.publish()
    former.publish()
    later.say(peers("former", "later"))
    later.say(Disown("id"))
    assert following(table) == "former"


async def test_a_route_that_is_handed_on_again_does_not_go_back_to_a_replica_that_has_lost_its_lease():
    table, owners, frozen, later = activator()
    frozen.publish()
    frozen.say(Synced((0,), 1))
    later.say(peers("later", "newest"))
    later.publish()
    later.say(Disown("id"))
    owners.sweep(monotonic() + 5)
    frozen.publish()
    assert (following(table), table.entries["id"].retiring_since) == ("later", None)
    Replica(owners, "newest", 12).publish()
    assert following(table) == "newest"


async def test_an_operator_of_the_first_release_is_followed_at_once_after_a_rollback():
    table, owners, _, later = activator()
    later.publish()
    owners.detach(later.link)
    Replica(owners, "first release", 0).publish()
    assert following(table) == "first release"


async def test_a_route_without_an_owner_is_retired_only_once_every_shard_has_been_heard():
    table, owners, former, later = activator()
    former.publish()
    former.say(Synced((0,), 2))
    owners.detach(former.link)
    later.say(Synced((1,), 2))
    owners.sweep(monotonic() + 3600)
    assert (table.synced, table.entries["id"].retiring_since) == (False, None)
    later.say(Synced((0, 1), 2))
    owners.sweep(monotonic() + 3600)
    assert (table.synced, table.entries["id"].retiring_since is not None) == (True, True)


def test_a_services_activators_grow_with_its_traffic_at_once_and_shrink_late():
    subset = SubsetSize(5, now=0)
    loads = (0, 0, 1), (0, 0, 700), (3200, 10, 710), (10, 4800, 720), (10, 10, 1200), (10, 10, 1400), (1e9, 0, 1401)
    counts = [subset.count(rps=rps, concurrency=concurrency, now=now) for rps, concurrency, now in loads]
    assert counts == [5, 3, 7, 10, 10, 3, 100]

"""The real leader's end of the link and real activators, with no cluster: the API server's two answers are faked."""

import asyncio
import base64
import contextlib
import json
import secrets

from msgspec.structs import replace

from support.activators import SERVICE_ACCOUNT, Fleet, Identity
from support.cluster import eventually
from upswell.control.link.activators import Activators
from upswell.kube.client import ApiError
from upswell.link.messages import AUDIENCE, Port, Route
from upswell.network.directory import Directory
from upswell.network.source_sets import SourceSets

NAMESPACE = "upswell-system"
USER = f"system:serviceaccount:{NAMESPACE}:{SERVICE_ACCOUNT}"


async def soon(check, timeout=30):
    return await eventually(check, timeout, interval=0.01)


class FakeAccounts:
    def __init__(self):
        self.identities = {}
        self.count = 0

    async def create(self, node):
        self.count += 1
        name = f"activator-{self.count}"
        token = f"x.{base64.urlsafe_b64encode(json.dumps({'sub': USER}).encode()).decode()}.{name}"
        self.identities[name] = Identity(f"uid-{name}", name, node, f"127.77.0.{self.count}", token)
        return self.identities[name]

    async def delete(self, identity):
        del self.identities[identity.name]


class FakeApi:
    def __init__(self, accounts):
        self._identities = accounts.identities

    async def create(self, _path, review, **_):
        name = review["spec"]["token"].rpartition(".")[2]
        extra = {"pod-name": name, "pod-uid": f"uid-{name}"}
        user = {"username": USER, "extra": {f"authentication.kubernetes.io/{k}": [v] for k, v in extra.items()}}
        return {"status": {"authenticated": True, "audiences": [AUDIENCE], "user": user}}

    async def get(self, path, **_):
        if not (pod := self._identities.get(path.rpartition("/")[2])):
            raise ApiError(404, "NotFound", "no such pod")
        status = {"phase": "Running", "podIP": pod.address, "podIPs": [{"ip": pod.address}]}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        return {"metadata": {"uid": pod.uid}, "spec": {"nodeName": pod.node}, "status": status}


class RecordingListener:
    def __init__(self):
        self.wants, self.timelines, self.changes = [], [], 0

    def request_held(self, route_id, node, seen_at):
        self.wants.append((route_id, node, seen_at))

    def first_byte(self, route_id, timeline):
        self.timelines.append((route_id, timeline))

    def changed(self):
        self.changes += 1


class Replica:
    """Stands for the Leases. As it is made, it is the only replica."""

    def __init__(self, identity="", epoch=0, leads=True):
        self.identity, self.epoch, self.leads = identity, epoch, leads
        self.others, self.takes_all = (), False

    def peers(self):
        return self.others

    def subscribe(self, on_peers):
        self.announce_peers = on_peers

    def take_all_shards(self, is_needed):
        self.takes_all = is_needed


class Rig:
    def __init__(self, fleet, kube, namespace=NAMESPACE, replica=None, port=None):
        self.fleet, self.heard, self.replica, self.port = (
            fleet,
            RecordingListener(),
            replica or Replica(),
            port or fleet.link_port,
        )
        self.source_sets = SourceSets(Directory())
        self.leader = Activators(
            kube, self.heard, self.source_sets, self.replica, namespace=namespace, service_account=SERVICE_ACCOUNT
        )
        self._serving = None

    async def lead(self, *, settle=True):
        self._serving = asyncio.create_task(self.leader.serve("127.0.0.1", self.port, self.fleet.certificates))
        await asyncio.sleep(0)
        if settle:
            self.leader.mark_synced()

    async def resign(self):
        self._serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._serving

    async def service(self, *activators, pods=(), protocol="http", ports=None, **settings):
        """A new route, once its activators have it."""
        name = secrets.token_hex(4)
        ports = ports or (Port("web", self.fleet.free_port(), protocol),)
        service = Service(self, Route(name, f"default/{name}", ports, **settings), activators)
        await service.change(pods=pods)
        return service


class Service:
    def __init__(self, rig, route, activators):
        self.rig, self.route, self.activators = rig, route, activators
        self.id, self.port = route.id, route.ports[0].listen
        self.address = activators[0].address, self.port
        self.url = f"http://{activators[0].address}:{self.port}"

    def publish(self, **options):
        self.rig.leader.publish(self.route, {activator.uid for activator in self.activators}, **options)

    async def change(self, **changes):
        if "pods" in changes:
            changes["pods"] = tuple(changes["pods"])
        self.route = replace(self.route, **changes)
        self.publish()
        await soon(lambda: self.load.current)

    @property
    def load(self):
        return self.rig.leader.load(self.id)

    @property
    def wants(self):
        return [(node, seen_at) for route_id, node, seen_at in self.rig.heard.wants if route_id == self.id]

    @property
    def timelines(self):
        return [timeline for route_id, timeline in self.rig.heard.timelines if route_id == self.id]

    async def until(self, **expected):
        def load_is_as_expected():
            assert {name: getattr(self.load, name) for name in expected} == expected
            return True

        await soon(load_is_as_expected)

    async def until_judged(self, *, requests, succeeded, failed):
        """Wait for these counts in the first activator's report."""

        def counts_are_as_expected():
            report = self.rig.leader._routes[self.id].reports()[self.activators[0].uid]
            assert (report.requests, report.succeeded, report.failed) == (requests, succeeded, failed)
            return True

        await soon(counts_are_as_expected)

    async def metric(self, name, /, **labels):
        return await self.activators[0].metric(f"upswell_activator_{name}", name=self.id, **labels)


@contextlib.asynccontextmanager
async def offline_rig(folder, *, lead=True):
    accounts = FakeAccounts()
    async with Fleet(folder, accounts) as fleet:
        rig = Rig(fleet, FakeApi(accounts))
        if lead:
            await rig.lead()
        try:
            yield rig
        finally:
            await rig.resign()

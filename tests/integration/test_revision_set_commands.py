"""The RevisionSet's CRD, `explain` and `rollback`, on a bare API server. Most tests write the status themselves."""

import asyncio
import json
import subprocess
import sys

import pytest

from support.cluster import api_server_alone, create_namespace, eventually, kubectl, operator_process
from support.ports import unused_port
from support.specs import autoscaler
from support.stored_sets import (
    ACCEPTED_SETS,
    LATEST,
    REFUSED_BY_THE_CRD,
    revision_of,
    revision_set,
    set_status,
    share,
    template,
)
from upswell.api.manifests import read_manifests
from upswell.api.revision_set import parse_revision_set
from upswell.cli.rollback_plan import RollbackError
from upswell.cli.rollback_writer import roll_back_from
from upswell.kube.client import ApiError, KubeClient
from upswell.kube.resources import AUTOSCALERS, DEPLOYMENTS, EVENTS, REVISION_SETS
from upswell.link.messages import SERVER_NAME
from upswell.sandbox.credentials import self_signed

STRICT_DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}
FIRST = template(1, nodeSelector={"disk": "ssd"})
SECOND = template(2, priorityClassName="high")
SPLIT = [share("shop-1", 90), share(LATEST, 10, "next")]


class Shop:
    def __init__(self, cluster, kube, namespace):
        self.cluster, self.kube, self.namespace = cluster, kube, namespace
        self.path = REVISION_SETS.path(namespace, "shop")

    async def apply(self, *flags, **spec):
        manifest = json.dumps(revision_set(**spec))
        await kubectl(self.cluster, "apply", "-n", self.namespace, *flags, "-f", "-", stdin=manifest, check=True)

    async def write_status(self, status):
        return await self.kube.patch(f"{self.path}/status", {"status": status})

    async def ship_two(self, *flags, **spec):
        await self.apply(*flags, template=SECOND, **spec)
        body = await self.write_status(set_status([share("shop-2", 100)], count=2, previous="shop-1"))
        for number, pod_template in enumerate([FIRST, SECOND], start=1):
            for resource, made in zip((AUTOSCALERS, DEPLOYMENTS), revision_of(body, number, pod_template), strict=True):
                await self.kube.create(resource.path(self.namespace), made)
        return body

    async def spec(self):
        return (await self.kube.get(self.path))["spec"]

    async def upswell(self, *arguments, kubeconfig=None):
        where = "-n", self.namespace, "--kubeconfig", str(kubeconfig or self.cluster.kubeconfig)
        command = [sys.executable, "-m", "upswell", *arguments, *where]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
async def cluster():
    """The shared one may have an operator, which would write the status too."""
    async with api_server_alone() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
async def kube(cluster):
    async with await KubeClient.connect(cluster.kubeconfig) as client:
        yield client


@pytest.fixture
async def shop(cluster, kube):
    return Shop(cluster, kube, await create_namespace(kube))


@pytest.mark.parametrize(("pattern", "body"), REFUSED_BY_THE_CRD)
async def test_the_api_server_refuses_and_says_why(kube, pattern, body):
    with pytest.raises(ApiError, match=pattern):
        await kube.create(REVISION_SETS.path("default"), body, STRICT_DRY_RUN)


@pytest.mark.parametrize("body", ACCEPTED_SETS)
async def test_what_is_stored_means_what_was_written_and_so_does_what_validate_prints(kube, body):
    stored = await kube.create(REVISION_SETS.path("default"), body, STRICT_DRY_RUN)
    assert parse_revision_set(stored) == parse_revision_set(body)
    (manifest,) = read_manifests(json.dumps(body).encode())
    printed = manifest.native(manifest.parsed.spec)
    assert (await kube.create(REVISION_SETS.path("default"), printed, STRICT_DRY_RUN))["spec"] == printed["spec"]


@pytest.mark.parametrize("traffic", [None, SPLIT], ids=["latest", "split"])
@pytest.mark.parametrize(
    "flags",
    [[], ["--server-side"], ["--server-side", "--field-manager=helm"]],
    ids=["client-side", "server-side", "another tool"],
)
async def test_the_next_apply_after_a_rollback_gives_exactly_its_manifest(shop, flags, traffic):
    await shop.ship_two(*flags, traffic=traffic)

    done = await shop.upswell("rollback", "shop")
    assert (done.returncode, done.stderr) == (0, "")
    assert "going back to shop-1" in done.stdout
    assert "Your manifest now differs from the cluster in spec.template" in done.stdout
    kept = traffic and [share(LATEST, 100), share(LATEST, 0, "next")]
    assert await shop.spec() == revision_set(template=FIRST, traffic=kept)["spec"]

    await shop.apply(*flags, template=template(3), traffic=traffic)
    assert await shop.spec() == revision_set(template=template(3), traffic=traffic)["spec"]


@pytest.mark.parametrize("flags", [[], ["--server-side"]])
async def test_two_rollbacks_and_a_manifest_without_its_split(shop, flags):
    await shop.ship_two(*flags, traffic=SPLIT)
    for number, restored in (1, FIRST), (2, SECOND):
        await roll_back_from(shop.kube, await shop.kube.get(shop.path), str(number))
        assert (await shop.spec())["template"] == restored
    await shop.apply(*flags, template=template(3))
    assert await shop.spec() == {"template": template(3)}


async def test_a_rollback_outlasts_a_write_of_status_but_yields_to_an_edit(shop):
    read = await shop.ship_two()
    await shop.write_status({"split": "shop-2 100%"})
    plan, _ = await roll_back_from(shop.kube, read, None)
    assert (plan.revision, await shop.spec()) == ("shop-1", {"template": FIRST})

    read = await shop.kube.get(shop.path)
    await shop.apply(template=template(3))
    with pytest.raises(RollbackError, match="someone changed shop just now"):
        await roll_back_from(shop.kube, read, "2")
    assert await shop.spec() == {"template": template(3)}


async def test_a_refused_rollback_changes_nothing(shop):
    await shop.ship_two()
    unknown, mistyped, same = await asyncio.gather(
        shop.upswell("rollback", "urs/shop", "--to", "9"),
        shop.upswell("rollback", "shpo"),
        shop.upswell("rollback", "shop", "--to", "shop-2", "-o", "json"),
    )
    assert (unknown.returncode, unknown.stderr) == (
        1,
        "error: shop has no revision '9'; its revisions are shop-1, shop-2\n",
    )
    assert (mistyped.returncode, "did you mean shop?" in mistyped.stderr) == (1, True)
    assert (same.returncode, json.loads(same.stdout)["changed"]) == (0, [])
    assert (await shop.kube.get(shop.path))["metadata"]["generation"] == 1


async def test_without_a_template_only_the_traffic_changes(shop):
    for name in "blue", "green":
        await shop.kube.create(AUTOSCALERS.path(shop.namespace), autoscaler(name=name))
    await shop.apply("--server-side", template=None, traffic=[share("green", 100, "live")])
    await shop.write_status({"previousRevision": "blue", "traffic": [share("green", 100)]})

    assert json.loads((await shop.upswell("rollback", "shop", "-o", "json")).stdout)["changed"] == ["spec.traffic"]
    assert await shop.spec() == {"traffic": [share("blue", 100), share("green", 0, "live")]}
    await shop.apply("--server-side", template=None, traffic=[share("green", 100)])
    assert await shop.spec() == {"traffic": [share("green", 100)]}


async def test_explain_finds_a_set_its_revisions_and_its_own_events(shop):
    body = await shop.ship_two()
    counts = {"status": {"actualScale": 3, "readyPods": 2}}
    await shop.kube.patch(AUTOSCALERS.path(shop.namespace, "shop-2", "status"), counts)
    for reason, uid in ("TrafficMoved", body["metadata"]["uid"]), ("OfAnEarlierShop", "other"):
        subject = {"kind": "RevisionSet", "namespace": shop.namespace, "name": "shop", "uid": uid}
        event = {"metadata": {"name": reason.lower()}, "involvedObject": subject, "reason": reason, "message": "a"}
        await shop.kube.create(EVENTS.path(shop.namespace), event)

    told, of_revision = await asyncio.gather(
        shop.upswell("explain", "shop", "-o", "json"), shop.upswell("explain", "shop-2")
    )
    account = json.loads(told.stdout)
    assert [(it["name"], it["percent"], it["replicas"], it["ready"]) for it in account["revisions"]] == [
        ("shop-1", 0, None, None),
        ("shop-2", 100, 3, 2),
    ]
    assert ([it["reason"] for it in account["events"]], account["doubts"]) == (["TrafficMoved"], [])
    assert "Part of:  the RevisionSet shop, with 100% of its traffic" in of_revision.stdout

    await shop.kube.create(AUTOSCALERS.path(shop.namespace), autoscaler(name="shop"))
    bare, by_kind = await asyncio.gather(shop.upswell("explain", "shop"), shop.upswell("explain", "urs/shop"))
    assert "for the RevisionSet of the same name, explain urs/shop" in bare.stdout
    assert by_kind.stdout.startswith(f"{shop.namespace}/shop, a RevisionSet\nReady:    yes, Serving\n")


async def test_explain_needs_only_the_right_to_get_the_set(shop, tmp_path):
    await shop.ship_two()
    for command in (
        ("role", "reader", "--verb=get", "--resource=revisionsets"),
        ("rolebinding", "reader", "--role=reader", f"--serviceaccount={shop.namespace}:default"),
        ("token", "default"),
    ):
        made = await kubectl(shop.cluster, "create", "-n", shop.namespace, *command, check=True)
    shop.cluster.control_plane.credentials.write_kubeconfig(tmp_path / "config", shop.kube.server, made.stdout.strip())

    told = await shop.upswell("explain", "shop", kubeconfig=tmp_path / "config")
    assert "you may not list PodAutoscalers" in told.stdout
    assert "In force: shop-2 100%" in told.stdout


async def test_the_operator_reuses_the_revision_that_a_rollback_restores(shop, tmp_path):
    async def is_latest(name):
        async def is_reported():
            body = await shop.kube.get(shop.path)
            assert body["status"]["observedGeneration"] == body["metadata"]["generation"]
            assert body["status"]["latestRevision"] == name
            return body["status"]["revisionCount"]

        return await eventually(is_reported, 60)

    self_signed(tmp_path, SERVER_NAME)
    flags = [f"--link-listen=127.0.0.1:{unused_port()}", f"--link-certificates={tmp_path}"]
    flags += [f"--namespace={shop.namespace}", f"--activation-namespace={shop.namespace}"]
    flags += ["--activator-account=kube-system/upswell-activator", "--no-leader-election", "--no-placement"]
    async with operator_process(shop.cluster.kubeconfig, *flags):
        for number, pod_template in enumerate([FIRST, SECOND], start=1):
            await shop.apply("--server-side", template=pod_template)
            await is_latest(f"shop-{number}")
        assert (await shop.upswell("rollback", "shop", "--to", "1")).stderr == ""
        assert await is_latest("shop-1") == 2
        await shop.apply("--server-side", template=template(3))
        assert await is_latest("shop-3") == 3

        told, of_revision = await asyncio.gather(shop.upswell("explain", "shop"), shop.upswell("explain", "shop-3"))
        print(told.stdout, of_revision.stdout)
        assert "Wanted:   shop-3 100%" in told.stdout
        assert "Part of:  the RevisionSet shop" in of_revision.stdout

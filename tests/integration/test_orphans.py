"""What a deleted RevisionSet or Service leaves behind, in a cluster whose garbage collector does nothing."""

import asyncio

from support.cluster import api_server_alone, deployment, eventually, operator_process
from support.ports import unused_port
from upswell.api.autoscaler import API_VERSION
from upswell.api.revision_set import KIND
from upswell.api.target import TargetRef
from upswell.cache.revision_sets import RevisionSetCache
from upswell.cache.slices import MANAGED_BY, US, Slice, slice_name
from upswell.control.activation.orphans import delete_if_orphaned
from upswell.control.revisions.orphans import OrphanSweep
from upswell.kube.client import KubeClient
from upswell.kube.informer import Identity
from upswell.kube.resources import DEPLOYMENTS, ENDPOINT_SLICES, REVISION_SETS, SERVICES
from upswell.kube.watches import Watches
from upswell.link.messages import SERVER_NAME
from upswell.sandbox.cluster import CONTROLLER_MANAGER, Sandbox
from upswell.sandbox.credentials import self_signed


async def test_only_the_objects_of_a_revision_set_that_is_really_gone_are_deleted():
    async with (
        Sandbox(nodes=0, without=[CONTROLLER_MANAGER]) as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
    ):

        async def owner(name):
            spec = {"template": deployment(name)["spec"]["template"]}
            body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
            uid = (await kube.create(REVISION_SETS.path("default"), body))["metadata"]["uid"]
            return {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": uid, "controller": True}

        async def child(name, *owners):
            body = deployment(name) | {"metadata": {"name": name, "ownerReferences": owners}}
            return await kube.create(DEPLOYMENTS.path("default"), body)

        async def remaining():
            return {it["metadata"]["name"] for it in (await kube.get(DEPLOYMENTS.path("default")))["items"]}

        replaced, deleted = await owner("web"), await owner("api")
        await child("of-replaced", replaced)
        await child("of-deleted", deleted)
        await child("released", deleted)
        await child("shared", deleted, {"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "other"})
        for name in "web", "api":
            await kube.delete(REVISION_SETS.path("default", name))
        await child("of-successor", await owner("web"))

        watches = Watches(kube)
        cache = RevisionSetCache(watches, ("default",))
        watching = asyncio.create_task(watches.run())
        await eventually(lambda: cache.synced)
        watching.cancel()
        await asyncio.wait([watching])
        # The cache is now behind, and hears neither of the new set nor of the removed reference.
        cache.note_child(DEPLOYMENTS, await child("of-unseen", await owner("new")))
        await kube.patch(DEPLOYMENTS.path("default", "released"), {"metadata": {"ownerReferences": None}})

        everything, elsewhere = await remaining(), OrphanSweep(kube, cache, lambda _: False)
        sweep = OrphanSweep(kube, cache, lambda _: True)
        for it in elsewhere, elsewhere, sweep:
            await it.run()
        assert await remaining() == everything
        await sweep.run()
        assert await remaining() == {"released", "shared", "of-successor", "of-unseen"}


async def test_only_the_slice_of_a_service_that_is_really_gone_is_deleted(tmp_path):
    async with api_server_alone() as sandbox, await KubeClient.connect(sandbox.kubeconfig) as kube:

        async def service_with_slice(name):
            body = {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}
            uid = (await kube.create(SERVICES.path("default"), body))["metadata"]["uid"]
            ours = Slice(slice_name(name, uid), uid, "gone", TargetRef(kind="Deployment", name=name), {}, ())
            await kube.create(ENDPOINT_SLICES.path("default"), ours.to_json(name, "IPv4", {}, "kube-system"))
            return Identity("default", name, uid), ours.name

        async def remaining():
            found = await kube.get(ENDPOINT_SLICES.path("default"), {"labelSelector": f"{MANAGED_BY}={US}"})
            return {it["metadata"]["name"] for it in found["items"]}

        orphans = {(await service_with_slice(name))[1] for name in ("replaced", "deleted")}
        for name in "replaced", "deleted":
            await kube.delete(SERVICES.path("default", name))
        successor, its_slice = await service_with_slice("replaced")
        await delete_if_orphaned(kube, successor, its_slice)
        assert await remaining() == {*orphans, its_slice}

        async def orphans_are_gone():
            return orphans.isdisjoint(await remaining())

        self_signed(tmp_path, SERVER_NAME)
        link = f"--link-listen=127.0.0.1:{unused_port()}", f"--link-certificates={tmp_path}"
        flags = "--activation-namespace=default", "--activator-account=kube-system/upswell-activator"
        async with operator_process(sandbox.kubeconfig, "--no-leader-election", "--no-placement", *link, *flags):
            await eventually(orphans_are_gone, 60)

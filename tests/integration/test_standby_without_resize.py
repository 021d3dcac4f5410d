"""Standby on a cluster whose API server has no resize subresource, as before Kubernetes 1.33."""

from support.needs import need
from upswell.kube.client import KubeClient
from upswell.sandbox.control_plane import API_SERVER
from upswell.sandbox.real_nodes.bare_install import BareInstall
from upswell.sandbox.real_nodes.cluster import RealCluster
from upswell.sandbox.real_nodes.requirements import require_real_nodes
from waking.sleeper import own_tenant
from waking.standby import HOOKS, StandbyWorkload, asked_for, mark


async def test_hooks_still_work_the_size_stays_and_status_says_so():
    need(require_real_nodes)
    async with (
        RealCluster(nodes=1, flags={API_SERVER: ["--feature-gates=InPlacePodVerticalScaling=false"]}) as cluster,
        await KubeClient.connect(cluster.kubeconfig) as kube,
        BareInstall(cluster, kube) as rig,
        own_tenant(rig) as tenant,
    ):
        web = await StandbyWorkload(tenant).create(**HOOKS)

        assert (await web.rests())["message"].startswith("it is suspended;")
        assert "cannot resize" in (await tenant.condition("AbleToStandBy", "ResizeUnsupported", "web"))["message"]
        await tenant.condition("Ready", "Scaling", "web")
        assert (asked_for(await web.pod()), await web.calls()) == ("100m", ["POST suspend"])
        await web.while_called(web.until(lambda pod: not mark(pod)))
        assert (await web.calls())[:2] == ["POST suspend", "POST resume"]

import pytest

from support.cluster import api_server_alone, fresh_namespace, operator_process
from support.placement import api
from support.placement import objects as o
from upswell.kube.client import ApiError, KubeClient
from upswell.kube.resources import PODS, RESOURCE_SLICES
from upswell.sandbox.cluster import API_SERVER


async def test_a_cluster_without_the_resource_api_works_too():
    flags = {API_SERVER: ["--runtime-config=resource.k8s.io/v1=false"]}
    async with (
        api_server_alone(nodes=1, flags=flags) as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
        fresh_namespace(kube) as namespace,
        operator_process(sandbox.kubeconfig),
    ):
        with pytest.raises(ApiError, match="404"):
            await kube.get(RESOURCE_SLICES.path())
        await api.create(kube, PODS, o.pod("p", namespace=namespace, schedulerName="upswell"))
        assert await api.bound_node(kube, namespace, "p") == sandbox.node_names[0]

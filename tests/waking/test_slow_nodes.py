"""A node's kubelet or kube-proxy stands still."""

import asyncio

import pytest

from support.cluster import eventually
from support.side_by_side import Crowd, side_by_side
from upswell.kube.resources import DEPLOYMENTS
from waking.sleeper import own_tenant, pausing, suspended


@pytest.fixture(scope="module")
def crowd(request, rig):
    return Crowd(request, tenant=lambda: own_tenant(rig))


@side_by_side
async def test_no_request_fails_when_the_nodes_learn_of_our_slice_5_s_late(tenant, rig):
    node = rig.cluster.nodes[0]  # The other's kubelet stands still meanwhile.
    body = pausing("web", 10, nodeSelector={"kubernetes.io/hostname": node.name})
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), body)
    await tenant.expose(selector=True)
    await eventually(lambda: tenant.answers("/health"), 60)
    old, _ = await tenant.work()
    with suspended(node, "kube-proxy") as proxy:
        await tenant.activate(selector=True)
        await tenant.reaches(0, "web")
        asyncio.get_running_loop().call_later(3, proxy.resume)  # The operator has waited 2 s already.

        async def is_served_by_a_new_pod():
            status, text = await tenant.get()
            statuses.add(status)
            return not text.startswith(old)

        statuses = set()
        await eventually(is_served_by_a_new_pod)
    assert statuses == {200}


@side_by_side
async def test_a_first_pod_that_its_kubelet_does_not_take_is_given_up(tenant, rig):
    await tenant.sleeper()
    node = rig.cluster.nodes[1]
    with suspended(node, "kubelet"):
        request = asyncio.create_task(tenant.work(**await tenant.via_activator(node.name)))
        (stalled,) = await tenant.pods_are(bool)
        await tenant.pods_are(lambda pods: stalled not in pods)
    name, _ = await request
    assert list(await tenant.settled()) == [name] != [stalled]
    assert "did not take" in (await tenant.last_wake())["reason"]

import contextlib
from pathlib import Path

import pytest

from support.cluster import api_server_alone, fresh_namespace
from support.placement.rig import Rig, create_account, create_priority_classes
from support.relay import Relay
from support.side_by_side import reorder
from upswell.kube.client import KubeClient
from upswell.kube.resources import NODES


def pytest_collection_modifyitems(items):
    """Those with clusters of their own end before the shared one starts."""
    reorder(items, Path(__file__).parent, key=lambda item: "bare_api_server" in item.fixturenames)


@pytest.fixture(scope="package")
async def bare_api_server():
    async with (
        api_server_alone() as sandbox,
        await KubeClient.connect(sandbox.kubeconfig) as kube,
    ):
        await create_priority_classes(kube)
        yield sandbox, kube, await create_account(kube)


@pytest.fixture
async def rig(bare_api_server):
    sandbox, kube, token = bare_api_server
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(kube.delete, NODES.path())
        namespace = await cleanup.enter_async_context(fresh_namespace(kube))
        relay = await cleanup.enter_async_context(Relay(sandbox, token).running())
        yield Rig(kube, namespace, relay, relay.kubeconfig, cleanup)

"""One sandbox for all tests that only need a namespace.

A test that stops components or adds nodes starts a Sandbox of its own, in the test or in a module-scoped fixture, and
uses none of these fixtures. Such tests run first, so two clusters never run at once.
"""

import pytest

from support.cluster import UNTHROTTLED, fresh_namespace
from upswell.kube.client import KubeClient
from upswell.sandbox.cluster import CONTROLLER_MANAGER, Sandbox


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "shared_sandbox" in item.fixturenames)


@pytest.fixture(scope="session")
async def shared_sandbox():
    """Apart from `cluster`, so that a module that has its own fixture of that name is still put first."""
    async with Sandbox(nodes=2, flags={CONTROLLER_MANAGER: UNTHROTTLED}) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def cluster(shared_sandbox):
    return shared_sandbox


@pytest.fixture(scope="session")
async def kube(cluster):
    async with await KubeClient.connect(cluster.kubeconfig) as client:
        yield client


@pytest.fixture
async def namespace(kube):
    async with fresh_namespace(kube) as name:
        yield name

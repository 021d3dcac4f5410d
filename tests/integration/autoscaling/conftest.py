from pathlib import Path

import pytest

from support.cluster import operator_process
from support.pages import serving_pages
from support.scaling import Tenant, fresh_tenant
from support.side_by_side import Crowd, reorder


def pytest_collection_modifyitems(items):
    """Those that start operators of their own come before the one that serves every namespace."""
    reorder(items, Path(__file__).parent, key=lambda item: "operator" in item.fixturenames)


@pytest.fixture
def tenant(kube, namespace):
    return Tenant(kube, namespace)


@pytest.fixture
async def endpoint():
    async with serving_pages() as served:
        yield served


@pytest.fixture(scope="package")
def crowd(request, kube):
    return Crowd(request, at_once=14, tenant=lambda: fresh_tenant(kube), endpoint=serving_pages)


@pytest.fixture(scope="package")
async def operator(cluster):
    flags = "--allow-local-endpoints", "--no-leader-election", "--no-placement"
    async with operator_process(cluster.kubeconfig, *flags) as running:
        yield running
    assert "Traceback" not in running.log

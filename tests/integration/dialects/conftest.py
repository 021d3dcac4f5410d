import pytest

from support.dialects import installation
from support.side_by_side import Crowd


@pytest.fixture(scope="package")
async def installed(tmp_path_factory):
    async with installation(tmp_path_factory.mktemp("dialects")) as running:
        yield running


@pytest.fixture
async def tenant(installed):
    logged = len(installed.operator.log)
    async with installed.tenant() as fresh:
        yield fresh
    print(installed.operator.log[logged:])


@pytest.fixture(scope="package")
def apis(installed):
    return installed.apis


@pytest.fixture(scope="package")
def crowd(request, installed):
    return Crowd(request, at_once=10, tenant=installed.tenant)

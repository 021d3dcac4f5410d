import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: a busy machine must not fail a test.
settings.register_profile(
    "upswell", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("upswell")

# The tests start hundreds of processes on two cores. Python's need not each compile our source, nor Go's save memory.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("GOGC", "400")

TESTS = Path(__file__).parent
NEED_NO_CLUSTER = "activator", "chart", "conformance", "unit"
# Those on real nodes, the image's, those that start a cluster of another kind for themselves, and those of faults,
# which wait in real time while operators are killed, frozen, cut off or restarted.
SLOW = (
    "chart/test_image.py",
    "e2e",
    "faults",
    "integration/autoscaling/test_faults.py",
    "integration/autoscaling/test_installations.py",
    "integration/autoscaling/test_sharding.py",
    "integration/autoscaling/test_start_up.py",
    "integration/autoscaling/test_switching_off.py",
    "integration/dialects/test_their_crd.py",
    "integration/placement/test_against_kube_scheduler.py",
    "integration/test_cluster_command.py",
    "integration/test_demo.py",
    "integration/test_oldest_kubernetes.py",
    "integration/test_standby_without_resize.py",
    "waking",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With two workers, one takes every test that needs a cluster, so that two clusters never run at once.

    It comes to the end-to-end tests late, when the other has built their image and no longer takes a core.
    """
    items.sort(key=lambda item: item.path.is_relative_to(TESTS / "e2e"))
    for item in items:
        if any(item.path.is_relative_to(TESTS / path) for path in SLOW):
            item.add_marker(pytest.mark.slow)
        if item.path.relative_to(TESTS).parts[0] not in NEED_NO_CLUSTER:
            item.add_marker(pytest.mark.xdist_group("cluster"))

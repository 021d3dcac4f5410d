"""Helpers for tests that run against a sandbox."""

import asyncio
import contextlib
import inspect
import secrets
import subprocess
import time

from upswell.kube.client import ApiError
from upswell.kube.resources import (
    AUTOSCALERS,
    DEPLOYMENTS,
    HPAS,
    NAMESPACES,
    PODS,
    REPLICA_SETS,
    REVISION_SETS,
    STATEFUL_SETS,
    Resource,
)
from upswell.sandbox.cluster import CONTROLLER_MANAGER, SCHEDULER, STAND_INS, Sandbox
from upswell.sandbox.operator_process import run_operator
from upswell.sandbox.stand_in_pod import ANNOTATION_PREFIX

CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")
UNTHROTTLED = ("--kube-api-qps=500", "--kube-api-burst=500")
"""For a controller manager that many tests share."""
SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts")


async def eventually(check, timeout=30, interval=0.1):
    """Call `check` until it returns something true, and return that.

    A check that returns nothing never passes. A failed assertion, a missing key or a 404 inside it means "not yet".
    """
    deadline = time.monotonic() + timeout
    while True:
        result, error = None, None
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
        except (AssertionError, LookupError, ApiError) as raised:
            if isinstance(raised, ApiError) and raised.status != 404:
                raise
            error = raised
        if error is None and result:
            return result
        if time.monotonic() > deadline:
            name = getattr(check, "__name__", check)
            raise AssertionError(f"{name} still gave {error or result!r} after {timeout} s") from error
        await asyncio.sleep(interval)


def sandbox_annotations(annotations):
    """Short names, such as "slots", get the sandbox's prefix. None stays, to remove an annotation in a patch."""
    return {
        name if "/" in name else ANNOTATION_PREFIX + name: None if value is None else str(value)
        for name, value in (annotations or {}).items()
    }


def deployment(name, replicas=1, annotations=None, **pod_spec):
    """A Deployment whose pods carry `annotations` and the label app=name, and listen on port 8000, named http."""
    container = {"name": "server", "image": "vllm-imitation", "ports": [{"name": "http", "containerPort": 8000}]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {
                "metadata": {"labels": {"app": name}, "annotations": sandbox_annotations(annotations)},
                "spec": {"containers": [container], **pod_spec},
            },
        },
    }


def is_ready(pod):
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


async def ready_pods(kube, namespace, app, count, timeout=30):
    """Wait until exactly `count` pods labelled app=`app` are ready, and return them."""
    ready = []

    async def enough_are_ready():
        pods = await kube.get(PODS.path(namespace), {"labelSelector": f"app={app}"})
        ready[:] = filter(is_ready, pods["items"])
        assert len(ready) == count, f"{len(ready)} pods of {app} are ready, not {count}"
        return True

    await eventually(enough_are_ready, timeout)
    return ready


async def until_observed(kube, path):
    """Until its controller has acted on the object as it stands. A Deployment then has its ReplicaSet."""

    async def is_observed():
        body = await kube.get(path)
        return body["status"]["observedGeneration"] == body["metadata"]["generation"]

    await eventually(is_observed, 60)


async def annotate(kube, pod, annotations):
    path = PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
    return await kube.patch(path, {"metadata": {"annotations": sandbox_annotations(annotations)}})


async def kubectl(cluster, *args, stdin=None, check=False):
    """Run kubectl against the sandbox. Returns a CompletedProcess with text; `check` asserts that it succeeded."""
    command = [cluster.program("kubectl"), *map(str, args)]
    done = await asyncio.to_thread(
        subprocess.run, command, input=stdin or "", capture_output=True, text=True, timeout=120, env=cluster.environment
    )
    assert not (check and done.returncode), done.stderr
    return done


@contextlib.asynccontextmanager
async def operator_process(kubeconfig, *flags, wait=True):
    """The real operator, once it is ready. It has .log, .pid, .listen, `await .get("/metrics")` and .process."""
    async with run_operator(kubeconfig, *flags, wait=wait) as operator:
        try:
            yield operator
        finally:
            print(operator.log)  # pytest shows it if the test fails.


async def create_namespace(kube):
    name = f"test-{secrets.token_hex(4)}"
    await kube.create(NAMESPACES.path(), {"metadata": {"name": name}})
    with _ignoring(409):  # The controller manager makes it too, if there is one.
        await kube.create(SERVICE_ACCOUNTS.path(name), {"metadata": {"name": "default"}})
    return name


async def empty_namespace(kube, name):
    for resource in REVISION_SETS, AUTOSCALERS, HPAS, DEPLOYMENTS, STATEFUL_SETS, REPLICA_SETS, PODS:
        with _ignoring(404):
            await kube.delete(resource.path(name), {"gracePeriodSeconds": 0}, timeout=60)


@contextlib.asynccontextmanager
async def fresh_namespace(kube):
    name = await create_namespace(kube)
    try:
        yield name
    finally:
        # First the namespace, so that nothing is replaced. Its controller would take seconds to empty it.
        with _ignoring(404, 409):
            await kube.delete(NAMESPACES.path(name=name))
        await empty_namespace(kube, name)


@contextlib.contextmanager
def _ignoring(*statuses):
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def api_server_alone(nodes=0, **options):
    """A sandbox in which nothing acts on what a test stores."""
    return Sandbox(nodes=nodes, without=[SCHEDULER, CONTROLLER_MANAGER, STAND_INS], **options)

import asyncio

from support.cluster import deployment, ready_pods
from support.side_by_side import side_by_side
from support.specs import api_source
from upswell.kube.resources import DEPLOYMENTS


@side_by_side
async def test_each_metrics_api_scales_a_target(tenant, apis):
    requesting = deployment("requesting", annotations={"startup-seconds": 0})
    requesting["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "100m"}}
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), requesting)
    names = "cpu", "memory", "custom", "external", "unrequested"
    *pods, with_requests = await asyncio.gather(
        *map(tenant.deploy, names), ready_pods(tenant.kube, tenant.namespace, "requesting", 1)
    )
    # Only each first pod has load, so the totals stay as they are while the targets grow.
    apis.set_usage(tenant.namespace, cpu=0, memory=0)
    apis.set_custom(tenant.namespace, "queue", 0, labels={"kind": "a"})
    for pod in (pods[0][0], pods[1][0], pods[4][0], with_requests[0]):
        apis.set_usage(tenant.namespace, pod=pod["metadata"]["name"], cpu="150000000n", memory="3Gi")
    apis.set_custom(tenant.namespace, "queue", 0.9, pod=pods[2][0]["metadata"]["name"], labels={"kind": "a"})
    apis.set_custom(tenant.namespace, "queue", 100, labels={"kind": "b"})
    for queue, jobs in ("a", 10), ("b", 20), ("other", 500):
        apis.set_external(tenant.namespace, "jobs.example.com|waiting", jobs, {"queue": queue})

    by_percent = api_source("resource", "cpu", 50, targetType="Utilization")
    sources = {
        "cpu": api_source("resource", "cpu", "50m"),
        "memory": api_source("resource", "memory", "1Gi"),
        "requesting": by_percent,
        "custom": api_source("custom", 'queue{kind="a"}', 0.3),
        "external": api_source("external", 'jobs.example.com|waiting{queue!="other"}'),
    }
    for name, source in (sources | {"unrequested": by_percent}).items():
        await tenant.autoscale(source, name=name)

    def settled(status):
        return (status["readyPods"], status["desiredScale"]) == (3, 3)

    await asyncio.gather(*(tenant.until(settled, name) for name in sources))
    assert "requests no cpu" in (await tenant.condition("MetricsAvailable", "NoRequest", "unrequested"))["message"]
    assert {name: await tenant.steps(name) for name in sources} == {name: [(1, 3)] for name in sources}


@side_by_side
async def test_the_external_api_wakes_a_target_and_fallback_holds_a_floor_while_it_fails(tenant, apis):
    await tenant.deploy(replicas=0)
    apis.set_external(tenant.namespace, "load", 0)
    await tenant.autoscale(api_source("external"), minReplicas=0, fallback={"replicas": 3, "after": "4s"})
    await tenant.until(lambda status: status["metrics"][0]["stable"] == 0)
    apis.set_external(tenant.namespace, "load", 7)
    await tenant.reaches(1)

    apis.fail(tenant.namespace, "the adapter is down")
    assert (await tenant.holds("Fallback"))["actualScale"] == 3
    assert "the adapter is down" in (await tenant.condition("MetricsAvailable", "MetricsApiFailed"))["message"]
    apis.set_external(tenant.namespace, "load", 0)
    apis.recover(tenant.namespace)
    await tenant.reaches(0)
    assert (await tenant.steps())[:2] == [(0, 1), (1, 3)]


@side_by_side
async def test_what_an_api_lacks_or_garbles_is_no_reading(tenant, apis):
    apis.set_external(tenant.namespace, "negative", "-1")
    apis.set_external(tenant.namespace, "empty", None)
    cases = {
        "unknown": (api_source("custom", "unknown"), "MetricNotFound"),
        "unreported": (api_source("resource", "cpu", 1), "NoPodMetrics"),
        "negative": (api_source("external", "negative"), "InvalidValue"),
        "empty": (api_source("external", "empty"), "NoMatchingSeries"),
    }

    async def holds_two(name, source, reason):
        await tenant.deploy(name, replicas=2)
        await tenant.autoscale(source, name=name)
        await tenant.condition("MetricsAvailable", reason, name)
        assert await tenant.replicas(name) == 2

    await asyncio.gather(*(holds_two(name, *case) for name, case in cases.items()))

"""The HPA strategy, with kube-controller-manager's own HPA controller."""

import asyncio

from support.cluster import eventually
from support.scaling import conditions
from support.side_by_side import side_by_side
from support.specs import api_source, autoscaler, pod_source
from upswell.kube.resources import HPAS


async def hpas(tenant):
    return {hpa["metadata"]["name"]: hpa for hpa in (await tenant.kube.get(HPAS.path(tenant.namespace)))["items"]}


async def hpas_are(tenant, *names):
    async def listed():
        assert list(await hpas(tenant)) == list(names)
        return True

    await eventually(listed)


@side_by_side
async def test_an_hpa_scales_is_mirrored_and_mended_and_goes_when_the_strategy_changes(installed, tenant, apis):
    (pod,) = await tenant.deploy(page="load 0\n")
    apis.set_custom(tenant.namespace, "load", 0)
    body = autoscaler(api_source("custom", target=0.5), scalingStrategy="HPA", maxReplicas=5)
    body["metadata"]["labels"] = {"team": "search", "app.kubernetes.io/instance": "tracked"}
    created = await tenant.apply(body)
    # The controller runs every second here, and could otherwise have forgotten the first count before we look.
    await tenant.until(lambda status: status["load"] == "0/0.5")
    apis.set_custom(tenant.namespace, "load", 1.5, pod=pod["metadata"]["name"])

    status = await tenant.until(lambda status: (status["actualScale"], status["load"]) == (3, "0.5/0.5"))
    assert (status["desiredScale"], conditions(status)["Ready"]["status"]) == (3, "True")
    assert await tenant.steps() == [(1, 3)]
    hpa = (await hpas(tenant))["chat-hpa"]
    assert status["lastScaleTime"] == hpa["status"]["lastScaleTime"]
    assert hpa["spec"]["metrics"][0]["pods"]["target"]["averageValue"] == "500m"
    assert hpa["metadata"]["labels"] == {"team": "search"}
    assert hpa["metadata"]["ownerReferences"][0]["uid"] == created["metadata"]["uid"]

    all_day = {"name": "always", "startTime": "00:00", "endTime": "24:00", "minReplicas": 4}
    await tenant.edit(schedules=[all_day])
    await tenant.reaches(4)
    await tenant.edit(paused=True)
    await hpas_are(tenant)
    await tenant.edit(paused=False, schedules=None)
    await hpas_are(tenant, "chat-hpa")

    await tenant.edit(scalingStrategy="KPA", metricsSources=[pod_source()], observeWindowSeconds=2)
    await hpas_are(tenant)
    await tenant.reaches(1)
    assert f"{tenant.namespace}/chat is not ready: the HorizontalPodAutoscaler" not in installed.operator.log


@side_by_side
async def test_someone_elses_hpa_is_never_changed_and_ours_is_put_back(tenant, apis):
    apis.set_external(tenant.namespace, "load", 10)

    async def beside(name, hpa_name, target):
        await tenant.deploy(name)
        reference = {"apiVersion": "apps/v1", "kind": "Deployment", "name": target}
        hpa = {"metadata": {"name": hpa_name}, "spec": {"scaleTargetRef": reference, "maxReplicas": 9}}
        theirs = await tenant.kube.create(HPAS.path(tenant.namespace), hpa)
        await tenant.apply(autoscaler(api_source("external"), name=name, scalingStrategy="HPA"))
        assert hpa_name in (await tenant.condition("Ready", "NativeHPA", name))["message"]
        await tenant.edit(name, scalingStrategy="KPA")
        await tenant.until(lambda status: status["observedGeneration"] == 2, name)
        kept = (await hpas(tenant))[hpa_name]
        assert (kept["spec"], kept["metadata"]["uid"]) == (theirs["spec"], theirs["metadata"]["uid"])

    async def edited_by_hand():
        await tenant.deploy("ours")
        await tenant.apply(autoscaler(api_source("external"), name="ours", scalingStrategy="HPA"))
        await tenant.condition("Ready", "Scaling", "ours")
        await tenant.kube.patch(HPAS.path(tenant.namespace, "ours-hpa"), {"spec": {"maxReplicas": 7}})

        async def is_put_back():
            return (await hpas(tenant))["ours-hpa"]["spec"]["maxReplicas"] == 100

        await eventually(is_put_back)
        await tenant.delete("ours")

    async def blind():
        await tenant.deploy("blind")
        source, fallback = api_source("external", "unknown"), {"replicas": 2, "after": "1s"}
        await tenant.apply(autoscaler(source, name="blind", scalingStrategy="HPA", fallback=fallback))
        await tenant.condition("MetricsAvailable", "FailedGetExternalMetric", "blind")
        await tenant.reaches(2, "blind")

    await asyncio.gather(beside("a", "a-hpa", "elsewhere"), beside("b", "theirs", "b"), edited_by_hand(), blind())
    await hpas_are(tenant, "a-hpa", "blind-hpa", "theirs")

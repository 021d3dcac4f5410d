"""What may be scaled, and by whom."""

import asyncio

import pytest

from support.cluster import CRDS, deployment, eventually, ready_pods
from support.scaling import conditions
from support.side_by_side import side_by_side
from support.specs import pod_source
from upswell.kube.resources import DEPLOYMENTS, HPAS, STATEFUL_SETS, Resource

pytestmark = pytest.mark.usefixtures("operator")

FLEETS = Resource("example.com/v1", "fleets")


@side_by_side
async def test_a_missing_target_is_reported_and_picked_up_when_it_appears(tenant, endpoint):
    endpoint.set(30)
    await tenant.autoscale(endpoint.source())
    assert "Deployment/chat does not exist" in (await tenant.condition("Ready", "TargetNotFound"))["message"]
    await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), deployment("chat"))
    await tenant.reaches(3)


@side_by_side
async def test_kinds_that_cannot_be_scaled_are_named(tenant):
    causes = {
        ("apps/v1", "DaemonSet"): "DaemonSet has no scale subresource",
        ("apps/v1", "Deploymnet"): "did you mean Deployment?",
        ("nothing.example.com/v1", "Thing"): "does not serve nothing.example.com/v1",
    }
    for api_version, kind in causes:
        await tenant.autoscale(name=kind.lower(), scaleTargetRef={"apiVersion": api_version, "kind": kind, "name": "x"})
    for (_, kind), cause in causes.items():
        assert cause in (await tenant.condition("AbleToScale", "TargetNotScalable", kind.lower()))["message"]


@side_by_side
async def test_a_stateful_set_and_a_custom_kind_are_scaled(tenant, endpoint):
    kube, namespace = tenant.kube, tenant.namespace
    stateful = deployment("stateful", annotations={"metrics-page": "load 25\n"}) | {"kind": "StatefulSet"}
    await kube.create(STATEFUL_SETS.path(namespace), stateful)
    await tenant.autoscale(name="stateful", scaleTargetRef={"kind": "StatefulSet", "name": "stateful"}, maxReplicas=3)

    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "subresources": {"scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}},
    }
    names = {"plural": "fleets", "kind": "Fleet"}
    definition = {"group": "example.com", "scope": "Namespaced", "names": names, "versions": [version]}
    await kube.create(CRDS.path(), {"metadata": {"name": str(FLEETS)}, "spec": definition})
    fleet = {"apiVersion": FLEETS.api_version, "kind": "Fleet", "metadata": {"name": "custom"}, "spec": {"size": 1}}
    await eventually(lambda: kube.create(FLEETS.path(namespace), fleet))
    endpoint.set(40)
    reference = {"apiVersion": FLEETS.api_version, "kind": "Fleet", "name": "custom"}
    await tenant.autoscale(endpoint.source(), pod_source(), name="custom", scaleTargetRef=reference)

    await asyncio.gather(tenant.reaches(3, "stateful", STATEFUL_SETS), tenant.reaches(4, "custom", FLEETS))
    assert "labelSelectorPath" in (await tenant.condition("MetricsAvailable", "NoSelector", "custom"))["message"]


@side_by_side
async def test_the_oldest_valid_autoscaler_acts_and_the_next_takes_over(tenant, endpoint):
    await tenant.deploy()
    endpoint.set(20)
    await tenant.autoscale(endpoint.source(target=True), name="invalid", target="chat")
    await tenant.autoscale(endpoint.source(), name="older", target="chat")
    await tenant.condition("ValidSpec", "Valid", "older")  # Within one second, the older is the one seen first.
    await tenant.autoscale(endpoint.source(target=4), name="newer", target="chat")

    invalid = await tenant.condition("ValidSpec", "InvalidSpec", "invalid")
    assert (
        invalid["message"] == "spec.metricsSources[0].targetValue: True is not a number; write it like 8, 0.5 or 500m"
    )
    assert "older PodAutoscaler older" in (await tenant.condition("Ready", "OtherAutoscaler", "newer"))["message"]
    await tenant.until(lambda status: status["actualScale"] == 2, "older")
    assert await tenant.steps("newer") == []

    await tenant.delete("older")
    await tenant.until(lambda status: status["actualScale"] == 5, "newer")


@side_by_side
async def test_a_native_hpa_on_the_target_stops_us(tenant, endpoint):
    await tenant.deploy()
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "chat"}
    hpa = {"metadata": {"name": "native"}, "spec": {"scaleTargetRef": target, "maxReplicas": 9}}
    await tenant.kube.create(HPAS.path(tenant.namespace), hpa)
    endpoint.set(30)
    await tenant.autoscale(endpoint.source())
    assert "HorizontalPodAutoscaler native" in (await tenant.condition("Ready", "NativeHPA"))["message"]
    assert await tenant.replicas() == 1

    await tenant.kube.delete(HPAS.path(tenant.namespace, "native"))
    await tenant.reaches(3)


@side_by_side
async def test_a_target_scaled_to_zero_by_hand_is_left_alone(tenant, endpoint):
    await tenant.deploy()
    endpoint.set(20)
    await tenant.autoscale(endpoint.source())
    await ready_pods(tenant.kube, tenant.namespace, "chat", 2)
    await tenant.resize(0)
    status = await tenant.holds("ScaledToZero")
    assert (status["actualScale"], conditions(status)["AbleToScale"]["status"]) == (0, "False")

    await tenant.resize(1)
    await tenant.reaches(2)


@side_by_side
async def test_raising_the_minimum_scales_up_a_target_that_rests_at_zero(tenant, endpoint):
    await tenant.deploy(replicas=0)
    endpoint.set(0)
    await tenant.autoscale(endpoint.source(), minReplicas=0)
    await tenant.condition("Ready", "Scaling")
    await tenant.edit(minReplicas=2)
    await tenant.reaches(2)


@side_by_side
async def test_a_refused_write_is_reported_once_and_tried_again(tenant, endpoint):
    kube, name = tenant.kube, tenant.namespace
    policies = Resource("admissionregistration.k8s.io/v1", "validatingadmissionpolicies")
    bindings = Resource("admissionregistration.k8s.io/v1", "validatingadmissionpolicybindings")
    rule = {"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["deployments/scale"]}
    frozen = {"expression": f"request.namespace != '{name}'", "message": "change freeze"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [frozen]}
    await kube.create(policies.path(), {"metadata": {"name": name}, "spec": policy})
    binding = {"policyName": name, "validationActions": ["Deny"]}
    await kube.create(bindings.path(), {"metadata": {"name": name}, "spec": binding})
    await tenant.deploy()

    async def is_frozen():
        return "change freeze" in str((await asyncio.gather(tenant.resize(1), return_exceptions=True))[0])

    await eventually(is_frozen)
    endpoint.set(30)
    await tenant.autoscale(endpoint.source())
    assert "change freeze" in (await tenant.condition("Ready", "FailedUpdateScale"))["message"]

    await kube.delete(bindings.path(name=name))
    await kube.delete(policies.path(name=name))
    status = await tenant.until(lambda status: status["actualScale"] == 3)
    assert [entry["success"] for entry in status["scalingHistory"]] == [False, True]

"""The manifests in AIBrix's repository, unchanged: each is accepted, and they scale."""

import asyncio

from support.aibrix_manifests import CACHE, WHOLE, manifest, path_of, validate
from support.cluster import deployment, kubectl, ready_pods
from support.dialects import RAY_FLEETS, role_pod
from support.pages import serving_pages
from support.side_by_side import side_by_side
from upswell.api.manifests import read_manifests
from upswell.kube.resources import DEPLOYMENTS, NAMESPACES


async def test_each_is_stored_unchanged_and_so_is_its_native_form(installed):
    await installed.kube.create(NAMESPACES.path(), {"metadata": {"name": "aibrix-system"}})
    theirs = [path_of(name).read_text() for name in WHOLE]
    ours = [validate(name, "yaml").stdout for name in WHOLE]
    for documents in theirs, ours:
        command = "create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-"
        done = await kubectl(installed.cluster, *command, stdin="\n---\n".join(documents), check=True)
        stored = [it.parsed.spec.to_json() for it in read_manifests(done.stdout.encode())]
        assert stored == [read_manifests(text.encode())[0].parsed.spec.to_json() for text in documents]


@side_by_side
async def test_one_of_each_strategy_source_and_target_kind_scales(installed):
    apis = installed.apis

    async def scales(name, prepare):
        body = manifest(name)
        async with installed.tenant() as tenant:
            target = body["spec"]["scaleTargetRef"]["name"]
            check = await prepare(tenant, target, body)
            await tenant.apply(body)
            await check()

    def grew(tenant, target, resource=DEPLOYMENTS):
        return lambda: tenant.reaches(2, target, resource, timeout=60)

    def a_deployment(set_load=lambda namespace: None):
        async def prepare(tenant, target, body):
            workload = deployment(
                target, annotations={"startup-seconds": 0, "metrics-page": "vllm:kv_cache_usage_perc 0.9"}
            )
            workload["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1"}}
            await tenant.kube.create(DEPLOYMENTS.path(tenant.namespace), workload)
            await ready_pods(tenant.kube, tenant.namespace, target, 1, timeout=60)
            await tenant.limit_pods(1)  # So that the load stays as it is.
            set_load(tenant.namespace)
            return grew(tenant, target)

        return prepare

    async def with_an_optimizer(tenant, target, body):
        (source,) = body["spec"]["metricsSources"]
        source["endpoint"] = endpoint.address  # The one edit: the cluster has no DNS.
        endpoint.set(200, source["path"], "vllm:deployment_replicas")
        await tenant.deploy(target, replicas=0)
        return grew(tenant, target)

    async def a_fleet(tenant, target, body):
        await tenant.add_ray_fleet(target, f"vllm:{CACHE} 0.9", "")
        apis.set_custom(tenant.namespace, CACHE, 0.9)
        return grew(tenant, target, RAY_FLEETS)

    def a_storm_service(per_set, first_sets, **counts):
        async def prepare(tenant, target, body):
            await tenant.add_storm_service(target, [{"name": "prefill", "replicas": per_set}], replicas=first_sets)
            await tenant.add_pods(target, *[role_pod(target, "prefill", "prefill_queue_length 15")] * 2)
            return lambda: tenant.roles_reach(target, **counts)

        return prepare

    cases = {
        "head-sample-kpa": a_deployment(),
        "head-sample-apa": a_deployment(),
        "v0.2.1-bench-apa": a_deployment(),
        "head-sample-hpa": a_deployment(lambda namespace: apis.set_custom(namespace, CACHE, 0.9)),
        "head-config-podautoscaler": a_deployment(lambda namespace: apis.set_usage(namespace, cpu="180m")),
        "head-sample-apa-resource": a_deployment(lambda namespace: apis.set_usage(namespace, cpu="90m")),
        "head-sample-external-metrics-apa": a_deployment(lambda it: apis.set_external(it, "aibrix_queue_depth", 80)),
        "head-sample-heterogeneous-deepseek-coder-7b-l20-podautoscaler": with_an_optimizer,
        "head-sample-deepseek-r1-deepseek-r1-autoscaling": a_fleet,
        "head-sample-volcano-engine-hpa-r1": a_fleet,
        "head-sample-stormservice-pool-1": a_storm_service(2, 1, prefill=3, sets=1),
        "head-sample-stormservice-replica": a_storm_service(1, 2, prefill=1, sets=3),
    }
    async with serving_pages() as endpoint:
        await asyncio.gather(*(scales(name, prepare) for name, prepare in cases.items()))

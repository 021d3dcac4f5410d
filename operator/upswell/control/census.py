"""Asking the API server whether a workload has ready pods that our watch has not shown us.

A watch that stalls in silence passes for current for up to 20 s. Pods that start meanwhile take load from those we
read, which looks like a lull.
"""

from upswell.control.scales import Scale
from upswell.kube.client import KubeClient
from upswell.kube.resources import PODS
from upswell.sources.pods import Workload, is_serving


async def has_unseen_pods(client: KubeClient, namespace: str, scale: Scale, seen: Workload) -> bool:
    """It costs a call only while fewer pods are seen ready than the target asks for."""
    if len(seen.ready) >= scale.replicas * scale.pods_per_replica:
        return False
    known = {pod.uid for pod in seen.ready}
    listed = await client.get(PODS.path(namespace), {"labelSelector": str(scale.selector)}, patient=False)
    return any(is_serving(pod) and pod["metadata"]["uid"] not in known for pod in listed.get("items") or ())

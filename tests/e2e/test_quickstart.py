"""A newcomer's first minutes, with the README's own commands."""

import json
import re
import shlex

from e2e import machine
from e2e.release import NAMESPACE, RESTRICTED
from e2e.workloads import EXAMPLES, example
from support.cluster import eventually, is_ready, kubectl, ready_pods
from support.helm import ROOT
from support.image import REPOSITORY
from upswell.kube.resources import NAMESPACES, PODS

FIRST_SCREEN = 45
LOG_LINE = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z INFO +\S.*")


def readme_command(start):
    first_screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:FIRST_SCREEN]).replace("\\\n", " ")
    found = re.search(rf"\b{start} .*", first_screen)
    assert found, f"the README's first screen has no `{start}`"
    return shlex.split(found[0].replace("$REPOSITORY", REPOSITORY), comments=True)


def running_servers(cluster, pods):
    """How many of the pods' containers have a process on a node."""
    return sum(machine.container_process(cluster.nodes, pod) is not None for pod in pods)


def test_the_readme_says_how_to_build_and_push_the_image():
    assert readme_command("docker push")[2] in readme_command("docker build")
    assert "placement.enabled=true" in readme_command("helm install")


async def test_containers_multiply_under_load_and_go_away_again(cluster, kube, helm, audit, uninstalled, namespace):
    release = uninstalled
    assert (await kube.get(NAMESPACES.path(name=NAMESPACE)))["metadata"]["labels"].items() >= RESTRICTED.items()
    await kube.patch(NAMESPACES.path(name=namespace), {"metadata": {"labels": RESTRICTED}})

    installing = await helm.run(*readme_command("helm install")[1:])
    assert "PodSecurity" not in installing.stderr
    leader = await release.leader()
    assert (await release.process(leader)).uids().effective == 65532

    manifests = example("quickstart.yaml") + example("quickstart-load.yaml")
    await kubectl(cluster, "apply", "-n", namespace, "-f", "-", stdin=manifests, check=True)

    async def four_are_ready():
        """A pod that is slow to answer is taken to be as busy as the others, so the count can pass 4."""
        ready = list(filter(is_ready, (await kube.get(PODS.path(namespace), {"labelSelector": "app=chat"}))["items"]))
        return len(ready) >= 4 and ready

    pods = await eventually(four_are_ready, 60)
    assert running_servers(cluster, pods) == len(pods)
    await eventually(lambda: running_servers(cluster, pods) <= 1, 120, interval=1)
    await ready_pods(kube, namespace, "chat", 1)

    async def report_of_the_load():
        """The Job may have had a failed pod first, and `kubectl logs job/` could choose that one."""
        done = {"labelSelector": "job-name=chat-load", "fieldSelector": "status.phase=Succeeded"}
        pod = (await kube.get(PODS.path(namespace), done))["items"][0]["metadata"]["name"]
        log = (await kubectl(cluster, "logs", "-n", namespace, pod, check=True)).stdout
        report = re.search(r"^\{.*", log, re.M)
        assert report, log
        return json.loads(report[0])

    load = await eventually(report_of_the_load, interval=0.5)
    assert load["served"] > 100
    assert load["failures"].keys() <= {"cannot connect"}  # The load starts before the first pod is ready.

    notes_command = re.search(r"kubectl (.* logs .*) --follow", installing.stdout)[1]
    story = (await kubectl(cluster, *shlex.split(notes_command), check=True)).stdout
    assert all(map(LOG_LINE.fullmatch, story.splitlines())), story
    assert "leading as" in story
    assert "taking part" in story
    changes = re.findall(rf"{namespace}/chat scaled \d+ -> (\d+): .*num_requests_running", story)
    assert list(map(int, changes)) == [call.body["spec"]["replicas"] for call in audit.scalings(namespace)]
    assert len(story.splitlines()) < len(changes) + 15

    for path in EXAMPLES.glob("*.yaml"):
        await kubectl(cluster, "apply", "--dry-run=server", "-n", "default", "-f", path, check=True)

"""The API server's own record of what the operator's pods asked of it."""

import json
from dataclasses import dataclass
from datetime import datetime

WRITE_VERBS = {"create", "update", "patch", "delete", "deletecollection"}
POD_NAME = "authentication.kubernetes.io/pod-name"
CREDENTIAL = "authentication.kubernetes.io/credential-id"
SERVICE_ACCOUNTS = ["system:serviceaccounts"]
LEASES = {"group": "coordination.k8s.io", "resources": ["leases"]}
POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "Request", "userGroups": SERVICE_ACCOUNTS, "verbs": ["update"]},
        {"level": "Request", "userGroups": SERVICE_ACCOUNTS, "verbs": ["create"], "resources": [LEASES]},
        {"level": "Metadata", "userGroups": SERVICE_ACCOUNTS},
    ],
}


@dataclass(frozen=True)
class Call:
    time: float
    pod: str
    credential: str
    verb: str
    resource: str
    namespace: str
    status: int
    unauthorized: bool
    body: dict
    account: str = ""
    name: str = ""


class Audit:
    def __init__(self, folder):
        self._log, policy = folder / "audit.log", folder / "policy.json"
        self._calls, self._read_up_to = [], 0
        policy.write_text(json.dumps(POLICY))
        self.flags = [f"--audit-policy-file={policy}", f"--audit-log-path={self._log}"]

    def calls(self, since):
        """Tests poll this while they time the operator, so each line is parsed only once."""
        with self._log.open("rb") as log:
            log.seek(self._read_up_to)
            *whole_lines, unfinished = log.read().split(b"\n")
            self._read_up_to = log.tell() - len(unfinished)
        self._calls += [_call(json.loads(line)) for line in whole_lines]
        return [call for call in self._calls if call.time >= since]

    def writes(self, since):
        return [call for call in self.calls(since) if call.verb in WRITE_VERBS]

    def scalings(self, namespace, since=0):
        """The changes of count that took effect."""
        wanted = namespace, "deployments/scale", 200
        return [call for call in self.writes(since) if (call.namespace, call.resource, call.status) == wanted]

    def refusals(self, account, since):
        """For want of a right. A namespace that is being deleted answers 403 too."""
        return [
            call
            for call in self.calls(since)
            if call.unauthorized and call.account in (account, f"{account}-activator")
        ]


def _call(event):
    about, extra = event.get("objectRef", {}), event["user"].get("extra", {})
    return Call(
        time=datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp(),
        pod=extra.get(POD_NAME, [""])[0],
        credential=extra.get(CREDENTIAL, [""])[0],
        verb=event["verb"],
        resource="/".join(about[part] for part in ("resource", "subresource") if part in about),
        namespace=about.get("namespace", ""),
        status=event.get("responseStatus", {}).get("code", 0),
        unauthorized=event.get("annotations", {}).get("authorization.k8s.io/decision") == "forbid",
        body=event.get("requestObject", {}),
        account=event["user"]["username"].rpartition(":")[2],
        name=about.get("name", ""),
    )

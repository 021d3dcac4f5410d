image:
  # Where you pushed the image. None is published: build it from the project's Dockerfile.
  repository: upswell
  # Defaults to the chart's appVersion.
  tag: ""
  # A digest ("sha256:...") is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# For a private registry, for example [{name: registry-login}].
imagePullSecrets: []

# The replicas share the autoscalers evenly, and take over from one that stops. Allow one for each 1,000 autoscalers,
# and one to spare.
replicas: 2
# Into how many parts the autoscalers are divided. Keep it at four or more for each replica, and at most 256.
shards: 64

# The namespaces whose PodAutoscalers this release serves. Empty means all of them.
# With a list, the release may write only there, and the namespaces must exist.
# Where the lists of several releases overlap, the older release acts.
watchNamespaces: []

placement:
  # Lets Upswell put pods on nodes itself, as for pods with `schedulerName: upswell`, and divide CapacityPools.
  # This grants the rights to read every pod and node, to bind and evict pods in the watched namespaces, and to create
  # pods in those of `activation.namespaces`.
  enabled: false

activation:
  # The namespaces whose workloads may sleep at zero and use RevisionSets, or ["*"] for all that are watched. This runs
  # an activator on each node. There it grants the rights to write EndpointSlices, Services and PodAutoscalers, to patch
  # pods, and to create and delete Deployments. Those could redirect any Service or run any pod, so prefer a list, which
  # keeps them out of kube-system.
  namespaces: []
  # Has the activators admit only the callers that a workload's ingress NetworkPolicies admit. This grants the right to
  # read every pod and node. If it is off, whoever can reach an activator's port reaches that Service.
  networkPolicies: true
  # A Secret with tls.crt and tls.key for the name `upswell-link`, and its ca.crt. By default the chart makes one.
  certificateSecret: ""
  # How long proxies and load balancers get to follow a changed EndpointSlice, before a workload sleeps and before the
  # activators leave its Service. It never delays a wake-up. Raise it for a load balancer that registers pods slowly.
  propagationDelay: 30s
  # How long Helm waits for sleeping workloads to be ready again, when it uninstalls the release or takes a namespace
  # from it. Keep it 2 minutes under Helm's --timeout.
  sweepTimeout: 3m
  activator:
    # The longest that a stopping activator waits for its held requests and running streams.
    terminationGracePeriodSeconds: 600
    resources:
      requests:
        cpu: 50m
        memory: 64Mi
      limits:
        memory: 512Mi
    # A workload wakes fastest on a node that has an activator, so GPU nodes are tolerated.
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    nodeSelector:
      kubernetes.io/os: linux
    affinity: {}
    priorityClassName: ""
    podAnnotations: {}
    podLabels: {}

aibrix:
  # Also serves AIBrix's PodAutoscalers (autoscaling.aibrix.ai). Turn AIBrix's own autoscaler off first. This grants
  # the right to patch StormServices and RayClusterFleets.
  enabled: false
  # Installs a CRD for them if the cluster has none. A bare `helm template` cannot ask, and takes it that there is none:
  # turn this off if you apply its output to a cluster that has AIBrix's.
  installCrd: true

secrets:
  # The namespaces in which a `prometheus` source may use a Secret, or ["*"] for all that are watched. Upswell uses only
  # those labelled autoscaling.upswell.dev/credentials=true, but the right that this grants covers any Secret there.
  namespaces: []
  # Narrows that right to Secrets with these names.
  names: []

# What every PodAutoscaler's `endpoint` may read outside its own namespace, such as [monitoring/prometheus]. An entry is
# NAMESPACE/SERVICE, a whole NAMESPACE, an address or a CIDR, or "*" for everything. Public addresses need no entry.
allowedEndpoints: []

# Lets a PodAutoscaler's `endpoint` be a loopback or link-local address. Whoever can write a PodAutoscaler can then
# make the operator call those addresses, a cloud's metadata service among them.
allowLocalEndpoints: false

log:
  # debug, info, warning or error.
  level: info
  # text or json.
  format: text

crds:
  # Installs Upswell's three CRDs, and upgrades them with the release. `helm uninstall` leaves them.
  # Turn this off for every release but one, or when you apply the CRDs yourself.
  install: true

rbac:
  # Creates the operator's roles and their bindings.
  create: true
  # Adds PodAutoscalers and RevisionSets to the built-in view, edit and admin roles.
  aggregate: true

serviceAccount:
  create: true
  # Defaults to the release's full name. Required when `create` is false.
  name: ""
  annotations: {}

# There is no CPU limit, because throttling would delay decisions and Lease renewals.
resources:
  requests:
    cpu: 100m
    memory: 192Mi
  limits:
    memory: 1Gi

podDisruptionBudget:
  # Keeps a replica running while nodes are drained.
  enabled: true
  maxUnavailable: 1

# These two apply to all our pods, and meet the `restricted` Pod Security profile. They name no user, so the image's
# 65532 applies, or the one that the platform assigns, as OpenShift does.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# The fields of the same names in the operator's pods.
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
topologySpreadConstraints: []
priorityClassName: ""
# When empty, the replicas prefer different nodes.
affinity: {}

podAnnotations: {}
podLabels: {}

# More for the operator's container, such as a CA bundle for HTTPS endpoints and SSL_CERT_FILE to name it.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

monitoring:
  serviceMonitor:
    # Needs the Prometheus Operator. With activation, it comes with a PodMonitor for the activators.
    enabled: false
    interval: 15s
    # The labels by which your Prometheus selects ServiceMonitors, for example {release: kube-prometheus-stack}.
    labels: {}
  alerts:
    # A PrometheusRule. Needs the Prometheus Operator.
    enabled: false
    # The labels by which your Prometheus selects rules.
    labels: {}
    # The names of alerts to leave out.
    disabled: []
  dashboard:
    # A ConfigMap for Grafana's dashboard sidecar. One release's copy shows all releases.
    enabled: false
    # Where the sidecar looks. Defaults to the release's namespace.
    namespace: ""
    labels:
      grafana_dashboard: "1"
    annotations: {}

# Replaces the name of the Deployment, Service, service account and Lease. That is upswell-RELEASE by default, or the
# release's name if it starts with upswell.
fullnameOverride: ""

{{/* What the operator may do, and why. rbac.yaml decides where each set applies. */}}

{{- define "upswell.rules.scaling" -}}
# Follow the autoscalers.
- apiGroups: [autoscaling.upswell.dev]
  resources: [podautoscalers]
  verbs: [get, list, watch]
# Report each decision and its reason.
- apiGroups: [autoscaling.upswell.dev]
  resources: [podautoscalers/status]
  verbs: [patch]
# Follow the RevisionSets, and read the split that the last leader stored.
- apiGroups: [autoscaling.upswell.dev]
  resources: [revisionsets]
  verbs: [get, list, watch]
# Record the split that is in force, or say that activation is off in the namespace.
- apiGroups: [autoscaling.upswell.dev]
  resources: [revisionsets/status]
  verbs: [patch]
# Read and set a target's replica count, and nothing else of it. A target can be of any kind.
- apiGroups: ["*"]
  resources: ["*/scale"]
  verbs: [get, update]
# See at once when a target appears, goes or is scaled by someone else.
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [list, watch]
# Find a target's ready pods and their addresses.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
# Keep an `endpoint` from the Services of other namespaces.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
# Stand back from a target that a HorizontalPodAutoscaler already scales.
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [list, watch]
# Keep a HorizontalPodAutoscaler of our own, under the HPA strategy.
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [create, update, delete]
# Read `resource` sources.
- apiGroups: [metrics.k8s.io]
  resources: [pods]
  verbs: [list]
# Read `custom` sources, and `external` ones with no endpoint. In these groups each metric is a resource.
- apiGroups: [custom.metrics.k8s.io, external.metrics.k8s.io]
  resources: ["*"]
  verbs: [get, list]
# Record changes and faults as Events, and count the repeated ones.
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end -}}

{{- define "upswell.rules.aibrix" -}}
# Follow AIBrix's autoscalers.
- apiGroups: [autoscaling.aibrix.ai]
  resources: [podautoscalers]
  verbs: [get, list, watch]
# Report each decision and its reason.
- apiGroups: [autoscaling.aibrix.ai]
  resources: [podautoscalers/status]
  verbs: [patch]
# Read a target's roles and selector, and set a role's replicas. No subresource offers those.
- apiGroups: [orchestration.aibrix.ai]
  resources: [stormservices, rayclusterfleets]
  verbs: [get, patch]
{{- end -}}

{{- define "upswell.rules.secrets" -}}
# Read the credentials that a `prometheus` source names. Kubernetes cannot limit this to labelled Secrets.
- apiGroups: [""]
  resources: [secrets]
  {{- with .Values.secrets.names }}
  resourceNames: {{ toJson . }}
  {{- end }}
  verbs: [get]
{{- end -}}

{{- define "upswell.rules.election" -}}
{{- $name := include "upswell.fullname" . }}
{{- $names := list $name (printf "%s-placement" $name) (printf "%s-adoption" $name) }}
{{- /* Up to the most shards, since the old replicas need their Leases during a rollout that lowers the number. */}}
{{- range until 256 }}
{{- $names = concat $names (list (printf "%s-replica-%d" $name .) (printf "%s-shard-%d" $name .)) }}
{{- end -}}
# Create the Leases at the first start, and follow the other replicas'. Kubernetes cannot limit these to our names.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, list, watch]
# Take, renew and release this release's own Leases.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: {{ toJson $names }}
  verbs: [get, update]
{{- end -}}

{{- define "upswell.rules.leaseReaders" -}}
# Let another installation that watches the same namespace see that this one is alive, and leave the namespace to it.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "upswell.fullname" . | quote }}]
  verbs: [get]
{{- end -}}

{{- define "upswell.rules.placementReads" -}}
# Know each node's room, which the pods of every namespace take.
- apiGroups: [""]
  resources: [nodes, pods]
  verbs: [list, watch]
# Read the labels by which anti-affinity selects namespaces.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
# Keep a pod with its volumes.
- apiGroups: [""]
  resources: [persistentvolumeclaims, persistentvolumes]
  verbs: [list, watch]
# Stay within the number of volumes that a node can attach.
- apiGroups: [storage.k8s.io]
  resources: [csinodes, volumeattachments]
  verbs: [list, watch]
# Choose pods to evict that their disruption budgets can spare.
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
# Keep a pod with the devices allocated to it.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims, resourceslices]
  verbs: [list, watch]
{{- end -}}

{{- define "upswell.rules.placementWrites" -}}
# Learn whether a binding whose answer was lost took effect.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
# Bind a pending pod that names Upswell as its scheduler.
- apiGroups: [""]
  resources: [pods/binding]
  verbs: [create]
# Say why a pod cannot be placed, and note the node that is being cleared for it.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# Make room for a pinned pod of higher priority, within disruption budgets.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
{{- end -}}

{{- define "upswell.rules.pools" -}}
# Follow the CapacityPools, which belong to no namespace.
- apiGroups: [autoscaling.upswell.dev]
  resources: [capacitypools]
  verbs: [list, watch]
# Report who wants what, who has it, and who yielded.
- apiGroups: [autoscaling.upswell.dev]
  resources: [capacitypools/status]
  verbs: [patch]
# Know the priority of a member's next pod, before that pod exists.
- apiGroups: [scheduling.k8s.io]
  resources: [priorityclasses]
  verbs: [list, watch]
{{- end -}}

{{- define "upswell.rules.poolMembers" -}}
# Read a target's pod template, to learn whether it is a member of a CapacityPool and where its next pod would fit.
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get]
{{- end -}}

{{- define "upswell.rules.activation" -}}
# Learn a Service's ports and selector.
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch]
# Give a Service that has no selector its target's when the activators leave, and take that off when they return.
- apiGroups: [""]
  resources: [services]
  verbs: [patch]
# Delete the Endpoints that Kubernetes leaves behind when a Service loses its selector.
- apiGroups: [""]
  resources: [endpoints]
  verbs: [get, delete]
# Point a Service at the activators, with EndpointSlices of our own.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
# List the activators there on OpenShift, which asks for this before a slice may hold pods' addresses.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices/restricted]
  verbs: [create]
# Keep a target awake if a gateway picks its pods itself.
- apiGroups: [inference.networking.k8s.io, inference.networking.x-k8s.io]
  resources: [inferencepools]
  verbs: [list, watch]
{{- if include "upswell.keepsPolicies" . }}
# Have the activators admit only the callers that a target's pods would.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
{{- end }}
# Mark the idlest pods to go first in a scale-down, hand a first pod to its ReplicaSet, and mark a pod on standby.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, patch]
# Shrink a pod on standby, and grow it again.
- apiGroups: [""]
  resources: [pods/resize]
  verbs: [patch]
# Replace a pod that cannot come back from standby, and remove a first pod that has failed.
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
# Read the template of the pod that a wake-up will start.
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get]
# Find the ReplicaSet of that template.
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [list]
{{- if .Values.placement.enabled }}
# Create a waking workload's first pod on the node where its request waits.
- apiGroups: [""]
  resources: [pods]
  verbs: [create]
{{- end }}
{{- end -}}

{{/*
Our owner references do not set blockOwnerDeletion, so OwnerReferencesPermissionEnforcement asks for no right on
revisionsets/finalizers.
*/}}
{{- define "upswell.rules.revisions" -}}
# Make a revision's Deployment from a RevisionSet's template, read that template back, and delete old revisions.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, create, delete]
# Give each revision a PodAutoscaler, keep it as the RevisionSet's `autoscaling` says, and delete it with the revision.
- apiGroups: [autoscaling.upswell.dev]
  resources: [podautoscalers]
  verbs: [get, create, patch, delete]
# Make a RevisionSet's Service and one for each tag, keep their ports, and delete that of a tag that has gone.
- apiGroups: [""]
  resources: [services]
  verbs: [get, create, patch, delete]
{{- end -}}

{{- define "upswell.rules.activationReads" -}}
# Read the labels by which NetworkPolicies select namespaces, and by which a mesh takes one in.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
{{- if include "upswell.keepsPolicies" . }}
# Know whose a caller's address is. A NetworkPolicy may admit the pods of any namespace, and always admits a pod's node.
- apiGroups: [""]
  resources: [nodes, pods]
  verbs: [list, watch]
{{- end }}
{{- end -}}

{{- define "upswell.rules.link" -}}
# Check that a caller's token is an activator's.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
{{- end -}}

{{- define "upswell.rules.ownPods" -}}
# Take an activator's address from its pod, and see the operator's pods end during an uninstall.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list]
# Learn where the running operator acts, before an upgrade, a rollback or an uninstall ends that.
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [{{ include "upswell.fullname" . | quote }}]
  verbs: [get]
# Stop the operator during an uninstall, so that it puts nothing back to sleep.
- apiGroups: [apps]
  resources: [deployments/scale]
  resourceNames: [{{ include "upswell.fullname" . | quote }}]
  verbs: [get, update]
{{- end -}}

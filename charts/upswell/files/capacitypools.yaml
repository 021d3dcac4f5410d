apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capacitypools.autoscaling.upswell.dev
spec:
  group: autoscaling.upswell.dev
  scope: Cluster
  names:
    kind: CapacityPool
    listKind: CapacityPoolList
    plural: capacitypools
    singular: capacitypool
    shortNames: [ucp]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Resource, type: string, jsonPath: .spec.resource}
        - {name: Used, type: number, jsonPath: .status.used}
        - {name: Capacity, type: number, jsonPath: .status.capacity}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Shares a scarce resource among the PodAutoscalers of some namespaces. Idle ones yield, and busy ones get fair shares.
          type: object
          required: [spec]
          properties:
            apiVersion:
              description: The group and version of this object.
              type: string
            kind:
              description: Always CapacityPool.
              type: string
            metadata:
              type: object
            spec:
              description: What is shared, and among whom.
              type: object
              required: [resource, namespaces]
              properties:
                resource:
                  description: The resource, such as nvidia.com/gpu, cpu or memory.
                  type: string
                  maxLength: 253
                  pattern: '^([a-z0-9.-]+/)?[A-Za-z0-9][A-Za-z0-9._-]*$'
                namespaces:
                  description: Every PodAutoscaler in these namespaces whose pods ask for the resource is a member.
                  type: array
                  minItems: 1
                  maxItems: 1000
                  items:
                    description: A namespace's name.
                    type: string
                    maxLength: 63
                    pattern: '^[a-z0-9]([a-z0-9-]*[a-z0-9])?$'
                nodeSelector:
                  description: The labels of the nodes that count. By default, all that have the resource.
                  type: object
                  additionalProperties:
                    description: A label's value.
                    type: string
                limit:
                  description: The most that the members may hold together. By default what the nodes have, less what other pods hold.
                  # Untyped, because int-or-string refuses a bare 0.5.
                  x-kubernetes-preserve-unknown-fields: true
                  minimum: 0
                  maxLength: 64
                  pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3}|[KMGTPE]i|[numkMGTPE])?$'
                minHold:
                  description: A pod that has just started is not taken away sooner. Default 1m.
                  type: string
                  maxLength: 32
                  x-kubernetes-validations:
                    - rule: >-
                        self.matches(r'^(0|([0-9]{1,9}(\.[0-9]{1,9})?(ms|s|m|h))+)$') && duration(self) <= duration('24h')
                      message: write a duration of at most 24h, like 30s, 5m or 1m30s
            status:
              description: Who wants what, and who has it.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                capacity:
                  description: How much there is to divide. CPU is in cores, and memory in bytes.
                  type: number
                used:
                  description: How much the members' pods hold, stopping ones included.
                  type: number
                members:
                  description: Up to 1,000 members. If there are more, those that are short of pods are the ones listed.
                  type: array
                  items:
                    description: One member.
                    type: object
                    required: [name]
                    properties:
                      name:
                        description: Its PodAutoscaler, as namespace/name.
                        type: string
                      wanted:
                        description: The pods that it would run without the pool.
                        type: integer
                      granted:
                        description: The pods that it has, or gets once room has been made.
                        type: integer
                      pods:
                        description: Its pods that are on the pool's nodes, and are not stopping.
                        type: integer
                      podSize:
                        description: >-
                          What one pod asks for, if the target is neither a Deployment nor a StatefulSet. It keeps such a member
                          in the pool while it has no pod.
                        type: number
                recentYields:
                  description: The last 10 pods that members gave up, oldest first.
                  type: array
                  items:
                    description: One pod.
                    type: object
                    properties:
                      time:
                        description: When it began to stop.
                        type: string
                        format: date-time
                      from:
                        description: The member that gave it up.
                        type: string
                      to:
                        description: The member that it made room for.
                        type: string
                      cause:
                        description: Idle, Spare, Failing, Floor, Priority, Share, Turn or Limit.
                        type: string
                conditions:
                  description: Ready, which means that the pool is being divided.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    description: One aspect of the pool's state.
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        description: The aspect.
                        type: string
                      status:
                        description: True, False or Unknown.
                        type: string
                        enum: ["True", "False", Unknown]
                      reason:
                        description: The cause, as one word for programs.
                        type: string
                      message:
                        description: The cause and the fix, for people.
                        type: string
                      observedGeneration:
                        description: The generation of the spec that this condition describes.
                        type: integer
                        format: int64
                      lastTransitionTime:
                        description: When the status last changed.
                        type: string
                        format: date-time

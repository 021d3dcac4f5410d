apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: revisionsets.autoscaling.upswell.dev
spec:
  group: autoscaling.upswell.dev
  scope: Namespaced
  names:
    kind: RevisionSet
    listKind: RevisionSetList
    plural: revisionsets
    singular: revisionset
    shortNames: [urs]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Latest, type: string, jsonPath: .status.latestRevision}
        - {name: Traffic, type: string, jsonPath: .status.split}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Why, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: Puts revisions behind one Service, gives each its own autoscaler, and moves traffic as capacity allows.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name.size() <= 58 && self.metadata.name.matches('^[a-z]([a-z0-9-]*[a-z0-9])?$')
              message: >-
                the name is also that of a Service and its revisions, so write at most 58 lower-case letters, digits and
                dashes, beginning with a letter
            - rule: >-
                !has(self.spec.traffic) ||
                self.spec.traffic.all(t, !has(t.tag) || self.metadata.name.size() + t.tag.size() < 63)
              fieldPath: .spec.traffic
              message: a tag's Service is named NAME-TAG, which may have at most 63 characters; shorten the tag
          properties:
            apiVersion:
              description: The group and version of this object.
              type: string
            kind:
              description: Always RevisionSet.
              type: string
            metadata:
              type: object
            spec:
              description: The pods to run, how they scale, and which revisions get the requests.
              type: object
              properties:
                template:
                  description: A pod template, as in a Deployment. Each change makes a revision. Without it, traffic names your own PodAutoscalers.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                autoscaling:
                  description: A PodAutoscaler's spec, less scaleTargetRef and activation.service. By default, 0 to 10 replicas.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                ports:
                  description: The ports of the Service. By default 80, which leads to the first container port.
                  type: array
                  minItems: 1
                  maxItems: 16
                  items:
                    description: One port.
                    type: object
                    required: [port]
                    properties:
                      name:
                        description: Required if there are several ports. It may name the protocol, as in grpc.
                        type: string
                        maxLength: 63
                      port:
                        description: The port on which clients call.
                        type: integer
                        minimum: 1
                        maximum: 65535
                      targetPort:
                        description: >-
                          The pods' port, by number or name. By default the same as port, except that the first entry
                          leads to the first container port if no container declares its number.
                        x-kubernetes-int-or-string: true
                      appProtocol:
                        description: The protocol, as in a Service. By default each connection's first bytes decide.
                        type: string
                        maxLength: 253
                traffic:
                  description: Which revisions should get the requests. By default, the latest gets all.
                  type: array
                  maxItems: 20
                  x-kubernetes-validations:
                    - rule: "self.map(t, has(t.percent) ? t.percent : 0).sum() == 100"
                      message: the percentages must add up to 100
                  items:
                    description: One revision's share.
                    type: object
                    x-kubernetes-validations:
                      - rule: has(self.revision) != (has(self.latest) && self.latest)
                        message: "give either revision or latest: true, and not both"
                    properties:
                      revision:
                        description: The name of a revision, which is that of its PodAutoscaler.
                        type: string
                        maxLength: 253
                      latest:
                        description: Stands for the revision of the present template.
                        type: boolean
                      percent:
                        description: Its share of the requests. Default 0.
                        type: integer
                        minimum: 0
                        maximum: 100
                      tag:
                        description: Makes the Service NAME-TAG, which reaches this revision alone.
                        type: string
                        maxLength: 61
                        pattern: '^[a-z]([a-z0-9-]*[a-z0-9])?$'
                maxSurge:
                  description: The pods that may run above the load's need while traffic moves, as a number or a share. Default 25%.
                  x-kubernetes-int-or-string: true
                swapAfter:
                  description: How long a new pod may wait for room before an old pod is stopped to make some. Default 10s.
                  type: string
                  maxLength: 32
                progressDeadline:
                  description: How long a revision's pods may take to become ready before it counts as failing. Default 10m.
                  type: string
                  maxLength: 32
                autoRollback:
                  description: Whether a revision that fails its requests, or cannot run, is rejected. Default true.
                  type: boolean
                revisionHistoryLimit:
                  description: How many old revisions are kept, besides those that have traffic or a tag. Default 5.
                  type: integer
                  minimum: 0
                  maximum: 100
            status:
              description: The split that is in force, and how far a move has come.
              type: object
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                latestRevision:
                  description: The revision of the present template.
                  type: string
                moveSettings:
                  description: The settings that moves follow, which are those of the last valid spec.
                  type: object
                  properties:
                    maxSurge:
                      description: As in the spec.
                      x-kubernetes-int-or-string: true
                    swapAfter:
                      description: As in the spec.
                      type: string
                    progressDeadline:
                      description: As in the spec.
                      type: string
                    autoRollback:
                      description: As in the spec.
                      type: boolean
                previousRevision:
                  description: The revision that the last move took traffic from.
                  type: string
                revisionCount:
                  description: How many revisions have been made. A number is never used twice.
                  type: integer
                split:
                  description: The traffic in force, in one line.
                  type: string
                traffic:
                  description: The shares and tags that are in force, in the order in which the revisions got traffic.
                  type: array
                  items:
                    description: One revision's share, or one tag.
                    type: object
                    required: [revision, percent]
                    properties:
                      revision:
                        description: The revision.
                        type: string
                      percent:
                        description: Its share of the requests.
                        type: integer
                      tag:
                        description: A tag whose Service leads to it.
                        type: string
                revisions:
                  description: Every revision that exists.
                  type: array
                  items:
                    description: One revision.
                    type: object
                    required: [name]
                    properties:
                      name:
                        description: The name of its PodAutoscaler.
                        type: string
                      wanted:
                        description: The percentage that the last valid spec asks for.
                        type: integer
                      started:
                        description: Whether it has ever had a ready pod.
                        type: boolean
                      rejected:
                        description: Why it was rejected. That holds until the spec asks for it anew.
                        type: string
                move:
                  description: Present while traffic is moving. A new leader continues from it.
                  type: object
                  properties:
                    neededPods:
                      description: The pods that the whole load needed when the move began.
                      type: number
                    room:
                      description: While pods are being swapped, how many there is room for.
                      type: integer
                conditions:
                  description: Ready and ValidSpec. Ready means that the split is as asked, and that no move is under way.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    description: One aspect of the RevisionSet's state.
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

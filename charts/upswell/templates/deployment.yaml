{{- $selector := include "upswell.selector" (list . "operator") | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "upswell.metadata" (dict "root" . "labels" $selector) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  revisionHistoryLimit: 3
  strategy:
    # A new pod is ready before an old one stops, so a bad upgrade leaves the old replicas running.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      {{- include "upswell.podMetadata" (dict "root" . "component" "operator" "values" .Values) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "upswell.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- include "upswell.podSettings" (dict "root" . "values" .Values) | nindent 6 }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- toYaml $selector | nindent 20 }}
                # Pods of the revision on its way out must not push the new ones together.
                matchLabelKeys: [pod-template-hash]
        {{- end }}
      containers:
        - name: operator
          {{- include "upswell.container" . | nindent 10 }}
          args:
            - operator
            - --listen=:8080
            - --lease-name={{ include "upswell.fullname" . }}
            - --lease-namespace={{ .Release.Namespace }}
            - --shards={{ .Values.shards | default 64 }}
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            - {{ ternary "--placement" "--no-placement" .Values.placement.enabled }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.aibrix.enabled }}
            - --aibrix
            {{- end }}
            {{- if .Values.allowLocalEndpoints }}
            - --allow-local-endpoints
            {{- end }}
            {{- range .Values.allowedEndpoints }}
            - {{ printf "--allow-endpoint=%s" . | quote }}
            {{- end }}
            {{- if .Values.activation.namespaces }}
            {{- range include "upswell.namespacesFor" (list . "activation") | fromJsonArray | default (list "*") }}
            - --activation-namespace={{ . }}
            {{- end }}
            - --activator-account={{ .Release.Namespace }}/{{ include "upswell.partName" (list . "activator") }}
            - --link-listen=:8443
            - --link-address=$(UPSWELL_POD_IP)
            - --link-certificates=/etc/upswell/link
            - --beacon-image={{ include "upswell.image" . }}
            - --beacon-port=19791
            - {{ ternary "--no-network-policies" "--network-policies" (empty (include "upswell.keepsPolicies" .)) }}
            {{- with .Values.activation.propagationDelay }}
            - --propagation-delay={{ . }}
            {{- end }}
            {{- end }}
          env:
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
            - name: UPSWELL_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- if .Values.activation.namespaces }}
            - {name: link, containerPort: 8443}
            {{- end }}
          {{- include "upswell.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.activation.namespaces }}
            - {name: link, mountPath: /etc/upswell/link, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
        {{- if .Values.activation.namespaces }}
        - name: link
          secret:
            secretName: {{ include "upswell.linkSecret" . | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

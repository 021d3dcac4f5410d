{{- if .Values.activation.namespaces }}
{{- $name := include "upswell.partName" (list . "link") }}
# Activators call the operator here. The replica that answers tells them the addresses of the others.
apiVersion: v1
kind: Service
metadata:
  {{- include "upswell.metadata" (dict "root" . "name" $name) | nindent 2 }}
spec:
  selector:
    {{- include "upswell.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: link, port: 8443, targetPort: link}
{{- if not .Values.activation.certificateSecret }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "upswell.metadata" (dict "root" . "name" $name) | nindent 2 }}
data:
  {{- /* An upgrade keeps the certificate. To renew it, delete the Secret and upgrade. */}}
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $days := 36500 }}
  {{- $authority := genCA "upswell-link-authority" $days }}
  {{- $leaf := genSignedCert "upswell-link" nil (list "upswell-link") $days $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $leaf.Cert }}
  tls.key: {{ b64enc $leaf.Key }}
  {{- end }}
{{- end }}
{{- end }}

{{- $selector := include "upswell.selector" (list . "operator") | fromYaml -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "upswell.metadata" (dict "root" . "labels" $selector) | nindent 2 }}
spec:
  # Headless, because each replica is scraped by itself: it exports the series of its own autoscalers.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}

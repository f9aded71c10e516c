{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
{{- $values := . }}
{{- /* Gateways through the control Service, whose endpoints outlast a pause. */}}
{{- range $component := list "control" "worker" }}
{{- $this := dict "root" $ "component" $component "suffix" $component "labels" $values.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "tidegate.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tidegate.selector" $this | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $values.interval }}
      {{- if eq $component "control" }}
      {{- /* Or every gateway would repeat every worker's series. */}}
      params:
        scope: [gateway]
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

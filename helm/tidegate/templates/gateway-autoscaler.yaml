{{- with .Values.gateway.autoscaling }}
{{- if .enabled }}
{{- if not (dig "requests" "cpu" "" $.Values.gateway.resources) }}
{{- fail "gateway.autoscaling needs gateway.resources.requests.cpu." }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tidegate.metadata" (dict "root" $ "component" "gateway" "suffix" "gateway") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tidegate.name" $ }}-gateway
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilization }}}
{{- end }}
{{- end }}

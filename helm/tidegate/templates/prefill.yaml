{{- if .Values.prefill.replicas }}
{{- $values := mergeOverwrite (deepCopy .Values.worker) (deepCopy .Values.prefill) (dict "autoscaling" (dict "enabled" false)) }}
{{- include "tidegate.workerPool" (dict "root" . "pool" "prefill" "values" $values) }}
{{- end }}

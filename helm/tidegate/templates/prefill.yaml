{{- define "tidegate.prefillWorkers" }}
{{- if .Values.prefill.replicas }}
{{- $values := mergeOverwrite (deepCopy .Values.worker) (deepCopy .Values.prefill) (dict "autoscaling" (dict "enabled" false)) }}
{{- include "tidegate.workerPool" (dict "root" . "kind" "prefill" "values" $values) }}
{{- end }}
{{- end }}
{{- include "tidegate.forEachModel" (list . "tidegate.prefillWorkers") }}

{{- define "tidegate.workers" }}
{{- include "tidegate.workerPool" (dict "root" . "kind" "worker" "values" .Values.worker) }}
{{- end }}
{{- include "tidegate.forEachModel" (list . "tidegate.workers") }}

{{- include "tidegate.workerPool" (dict "root" . "pool" "worker" "values" .Values.worker) }}

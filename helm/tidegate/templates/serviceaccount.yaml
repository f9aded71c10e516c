{{- if .Values.serviceAccount.create }}
{{- $metadata := include "tidegate.metadata" (dict "root" . "component" "fleet" "annotations" .Values.serviceAccount.annotations) | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- set $metadata "name" (include "tidegate.serviceAccount" .) | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $rules := tpl ($.Files.Get "files/alerts.yaml") $ | fromYamlArray }}
{{- range $rules }}
{{- /* The queries aggregate these away, and Alertmanager needs them to route and to tell fleets apart. */}}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
{{- $_ := set . "expr" (include "tidegate.query" (dict "root" $ "query" .expr)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "tidegate.metadata" (dict "root" $ "component" "fleet" "labels" .labels) | nindent 2 }}
spec:
  groups:
    - name: {{ include "tidegate.name" $ }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}

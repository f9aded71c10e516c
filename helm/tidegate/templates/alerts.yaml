{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $models := dict }}
{{- include "tidegate.models" (list $ $models) }}
{{- $rules := list }}
{{- range $key, $model := $models }}
{{- range tpl ($.Files.Get "files/alerts.yaml") $ | fromYamlArray }}
{{- /* The queries aggregate these away, and Alertmanager needs them to route and to tell fleets apart. */}}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
{{- $isOfOneModel := regexMatch "FLEET|WORKERS" .expr }}
{{- if and $isOfOneModel $.Values.models }}
{{- $_ := set .labels "fleet" (include "tidegate.fleet" $model) }}
{{- end }}
{{- $_ := set . "expr" (include "tidegate.query" (dict "root" $model "query" .expr)) }}
{{- if or $isOfOneModel (not $key) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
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

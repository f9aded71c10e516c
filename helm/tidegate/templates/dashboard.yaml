{{- /* One model's dashboard, as JSON. */}}
{{- define "tidegate.dashboard" }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/panels.yaml" | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict
  "refId" (printf "%c" (add 65 (len $targets)))
  "legendFormat" $legend
  "expr" (include "tidegate.query" (dict "root" $ "query" $query))) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index)
  "type" "timeseries"
  "title" $panel.title
  "datasource" $source
  "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))
  "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0) "overrides" list)
  "targets" $targets) }}
{{- end }}
{{- $release := list .Release.Namespace .Release.Name .Key | compact | join "/" }}
{{- toJson (dict
  "uid" (printf "tidegate-%s" (sha256sum $release | trunc 10))
  "title" (printf "Tidegate %s" $release)
  "tags" (list "tidegate")
  "schemaVersion" 39
  "refresh" "30s"
  "time" (dict "from" "now-1h" "to" "now")
  "templating" (dict "list" (list (dict "name" "datasource" "label" "Data source" "type" "datasource" "query" "prometheus")))
  "panels" $panels) }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
{{- $models := dict }}
{{- include "tidegate.models" (list . $models) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tidegate.metadata" (dict "root" . "component" "fleet" "suffix" "dashboard" "labels" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  {{- /* The sidecar writes every namespace's dashboards into one folder. */}}
  {{- range $models }}
  {{ .Release.Namespace }}-{{ include "tidegate.suffix" (list . (include "tidegate.name" .)) }}.json: {{ include "tidegate.dashboard" . | quote }}
  {{- end }}
{{- end }}

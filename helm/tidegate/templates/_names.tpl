{{/* Short enough for every suffix, and for the 52 characters that a StatefulSet's name may have. */}}
{{- define "tidegate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tidegate" .Release.Name) (contains "tidegate" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* Only gateways get the aliases, so a change to those restarts no worker. */}}
{{- define "tidegate.modelName" -}}
{{- if kindIs "slice" .Values.servedModelName -}}
{{- first .Values.servedModelName | default "" -}}
{{- else -}}
{{- .Values.servedModelName -}}
{{- end -}}
{{- end }}

{{/* Another model is another fleet, so it meets neither the old workers nor the old updates. */}}
{{- define "tidegate.fleet" -}}
{{- $identity := list .Values.model .Values.revision (include "tidegate.modelName" .) .Values.worker.engine | toJson -}}
{{- $start := .Values.fleet | default (printf "%s.%s" .Release.Namespace .Release.Name) -}}
{{- list $start .Key (sha256sum $identity | trunc 10) | compact | join "-" -}}
{{- end }}

{{/* A hash, since a fleet's name can be too long for a label. */}}
{{- define "tidegate.fleetLabel" -}}
tidegate/fleet: {{ include "tidegate.fleet" . | sha256sum | trunc 10 | quote }}
{{- end }}

{{/* Takes root, component and, for a pool of workers, pool. */}}
{{- define "tidegate.selector" -}}
app.kubernetes.io/name: tidegate
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- with .pool }}
tidegate/pool: {{ . }}
{{- end }}
{{- end }}

{{/* Takes what tidegate.selector takes, and optionally suffix, labels and annotations. */}}
{{- define "tidegate.metadata" -}}
name: {{ list (include "tidegate.name" .root) .suffix | compact | join "-" }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "tidegate.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* PromQL matchers for the gateways' series. A ServiceMonitor's job is named after its Service. */}}
{{- define "tidegate.gatewaySeries" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "tidegate.name" . }}-control"
{{- end }}

{{/* For those of them that are about this model's fleet. */}}
{{- define "tidegate.fleetSeries" -}}
{{ include "tidegate.gatewaySeries" . }}
{{- if .Values.models }},fleet="{{ include "tidegate.fleet" . }}"{{ end }}
{{- end }}

{{- define "tidegate.workerSeries" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "tidegate.name" . }}-worker"
{{- if .Values.models }},model_name={{ include "tidegate.servedName" . | quote }}{{ end }}
{{- end }}

{{/* Takes root and query, in which GATEWAYS, FLEET and WORKERS stand for those matchers. */}}
{{- define "tidegate.query" -}}
{{- $query := .query -}}
{{- range $word, $matchers := dict "GATEWAYS" "gatewaySeries" "FLEET" "fleetSeries" "WORKERS" "workerSeries" -}}
{{- $query = replace (print "{" $word) (print "{" (include (print "tidegate." $matchers) $.root)) $query -}}
{{- end -}}
{{- $query -}}
{{- end }}

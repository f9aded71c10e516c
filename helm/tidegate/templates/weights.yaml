{{- $models := dict }}
{{- include "tidegate.models" (list . $models) }}
{{- /* Tells the jobs of a later revision whether they have something to undo. */}}
{{- /* Every revision has it, since Helm never deletes what only a failed upgrade made. */}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tidegate.metadata" (dict "root" . "component" "weights" "suffix" "weights") | nindent 2 }}
data:
  {{- range $models }}
  {{- $key := include "tidegate.fleetKey" . }}
  {{- /* With --reuse-values, a release of an older chart has neither `weights` nor `adapters`. */}}
  {{ quote $key }}: {{ (.Values.weights | default dict).source | default "" | quote }}
  {{ printf "%s-adapters" $key | quote }}: {{ .Values.adapters | default dict | keys | sortAlpha | join " " | quote }}
  {{- end }}
  {{- if .Values.models }}
  fleets: {{ include "tidegate.fleets" . | quote }}
  {{- end }}

{{- define "tidegate.weightsJob" }}
{{- $values := .Values.weights | default dict }}
{{- $key := include "tidegate.fleetKey" . }}
{{- $wait := printf "--wait=%s" (include "tidegate.jobSeconds" .) }}
{{- $job := dict "root" . "component" "weights" }}
{{- if $values.source }}
{{- $args := list $wait (printf "--version=%s" (include "tidegate.text" $values.version)) }}
{{- with $values.revision }}
{{- $args = append $args (printf "--source-revision=%s" .) }}
{{- end }}
{{- $args = concat $args (list "--" $values.source) }}
{{- $job = merge $job (dict "hooks" "post-install,post-upgrade,post-rollback" "command" (list "tidegate" "rollout") "args" $args) }}
{{- else }}
{{- /* Weights that the chart didn't roll out, such as a trainer's, are left alone. */}}
{{- $script := printf `test -z "$PREVIOUS" || exec tidegate rollout --boot %s` $wait }}
{{- $hooks := ternary "pre-rollback" "pre-upgrade,pre-rollback" (empty (include "tidegate.previous" (dict "root" . "key" $key))) }}
{{- $job = merge $job (dict "hooks" $hooks "command" (list "sh" "-c") "args" (list $script) "previous" $key) }}
{{- end }}
{{- include "tidegate.job" $job }}
{{- end }}
{{- include "tidegate.forEachModel" (list . "tidegate.weightsJob") }}

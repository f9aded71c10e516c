{{- define "tidegate.image" -}}
{{- $image := .Values.image -}}
{{- $reference := ternary (printf "@%s" $image.digest) (printf ":%s" ($image.tag | default .Chart.AppVersion)) (ne $image.digest "") -}}
image: {{ print $image.repository $reference | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes what tidegate.selector and tidegate.secretEnv take, and values: the component's own. */}}
{{- define "tidegate.podMetadata" -}}
labels:
  {{- include "tidegate.selector" . | nindent 2 }}
  {{- if ne .component "redis" }}
  {{- include "tidegate.fleetLabel" .root | nindent 2 }}
  {{- end }}
  {{- with .values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
annotations:
  checksum/secrets: {{ include "tidegate.secretChecksum" . | quote }}
  {{- with .values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "tidegate.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "tidegate.name" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{/* What every pod's spec has. Takes root and values. */}}
{{- define "tidegate.podSpec" -}}
{{- /* A Service named tidegate would otherwise set TIDEGATE_PORT=tcp://... in every container. */ -}}
enableServiceLinks: false
serviceAccountName: {{ include "tidegate.serviceAccount" .root | quote }}
automountServiceAccountToken: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- with get $.values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The flags that gateways and workers share, then the component's settings. Takes root, component, values, and place: where those are written. */}}
{{- define "tidegate.flags" -}}
- {{ printf "--host=%s" .root.Values.listenAddress | quote }}
- --port={{ .values.port }}
- --fleet={{ include "tidegate.fleet" .root }}
- --drain-timeout={{ toJson .values.drainTimeout }}
{{- $known := get (.root.Files.Get "files/flags.yaml" | fromYaml) .component }}
{{- range $flag, $value := .values.settings }}
{{- $place := printf "%s.settings.%s" $.place $flag }}
{{- if not (hasKey $known $flag) }}
{{- fail (printf "%s is no flag of a %s. The chart's files/flags.yaml lists them." $place $.component) }}
{{- end }}
{{- with include "tidegate.argument" (dict "place" $place "flag" $flag "value" $value "takes" (get $known $flag)) }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* One setting as an argument, or nothing for a switch that is off. Takes place, flag, value and takes. */}}
{{- define "tidegate.argument" -}}
{{- /* Printed plainly, a large number would come out as 1e+06. */ -}}
{{- $text := include "tidegate.text" .value -}}
{{- if kindIs "slice" .takes -}}
  {{- /* YAML reads a bare on or off as a boolean. */ -}}
  {{- if and (kindIs "bool" .value) (has "on" .takes) -}}
    {{- $text = ternary "on" "off" .value -}}
  {{- end -}}
  {{- if not (has $text .takes) -}}
    {{- fail (printf "%s is %s, and must be one of %s." .place $text (join ", " .takes)) -}}
  {{- end -}}
  --{{ .flag }}={{ $text }}
{{- else if eq .takes "switch" -}}
  {{- if not (has $text (list "true" "false")) -}}
    {{- fail (printf "%s is %s, and must be true or false." .place $text) -}}
  {{- end -}}
  {{- if eq $text "true" }}--{{ .flag }}{{ end -}}
{{- else if kindIs "bool" .value -}}
  {{- fail (printf "%s is no switch, and needs a value." .place) -}}
{{- else -}}
  --{{ .flag }}={{ $text }}
{{- end -}}
{{- end }}

{{- define "tidegate.redisEnv" -}}
- name: TIDEGATE_REDIS
  {{- with .Values.externalRedis }}
  {{- if .existingSecret }}
  valueFrom:
    secretKeyRef:
      name: {{ .existingSecret | quote }}
      key: {{ .key | quote }}
  {{- else }}
  value: {{ .url | default (printf "redis://%s-redis:%v" (include "tidegate.name" $) $.Values.redis.port) | quote }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes what tidegate.metadata takes, and values. */}}
{{- define "tidegate.budget" -}}
{{- if .values.budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tidegate.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tidegate.selector" . | nindent 6 }}
  maxUnavailable: {{ .values.budget.maxUnavailable }}
  {{- /* A pause makes every gateway unready. Under the default policy none could then be evicted. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
{{- end }}

{{/* A string, or a number as it was written. */}}
{{- define "tidegate.text" -}}
{{- ternary . (toJson .) (kindIs "string" .) -}}
{{- end }}

{{/* A container's argument, in which Kubernetes expands no $(VARIABLE). */}}
{{- define "tidegate.literal" -}}
{{- replace "$" "$$" . | toJson -}}
{{- end }}

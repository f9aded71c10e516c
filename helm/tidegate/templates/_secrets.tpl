{{/* Not empty if the chart runs Redis itself. */}}
{{- define "tidegate.ownRedis" -}}
{{- if not (or .Values.externalRedis.url .Values.externalRedis.existingSecret) }}true{{ end -}}
{{- end }}

{{/* The name of the Secret that holds an entry of .Values.secrets, or nothing. Takes root and secret. */}}
{{- define "tidegate.secretName" -}}
{{- $entry := get .root.Values.secrets .secret -}}
{{- $optional := or (eq .secret "hubToken") (and (eq .secret "redisPassword") (not (include "tidegate.ownRedis" .root))) -}}
{{- if $entry.existingSecret -}}
{{- $entry.existingSecret -}}
{{- else if or $entry.value (not $optional) -}}
{{- include "tidegate.name" .root -}}
{{- end -}}
{{- end }}

{{/* Takes root, and secrets: a map from a variable's name to an entry of .Values.secrets. */}}
{{- define "tidegate.secretEnv" -}}
{{- range $variable, $secret := .secrets }}
{{- with include "tidegate.secretName" (dict "root" $.root "secret" $secret) }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef:
      name: {{ . | quote }}
      key: {{ (get $.root.Values.secrets $secret).key | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Changes with the given secrets' values, so that only the pods which use them restart. Takes the same. */}}
{{- define "tidegate.secretChecksum" -}}
{{- $given := dict -}}
{{- range $variable, $secret := .secrets -}}
{{- $_ := set $given $variable (get $.root.Values.secrets $secret).value -}}
{{- end -}}
{{- toJson $given | sha256sum -}}
{{- end }}

{{- $name := include "tidegate.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- range $secret, $entry := .Values.secrets }}
{{- if and (not $entry.existingSecret) (include "tidegate.secretName" (dict "root" $ "secret" $secret)) }}
{{- $_ := set $data $entry.key (b64enc $entry.value | default (get $kept $entry.key) | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata: {{- include "tidegate.metadata" (dict "root" $ "component" "fleet") | nindent 2 }}
type: Opaque
data: {{- toYaml . | nindent 2 }}
{{- end }}

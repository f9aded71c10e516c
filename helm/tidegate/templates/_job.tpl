{{/*
A hook that runs the tidegate command against one model's fleet. Takes
  root, component
  hooks          when it runs
  command, args  lists, in which Kubernetes is to expand nothing
  previous       optionally, the key of the weights' ConfigMap that it gets as $PREVIOUS
*/}}
{{- define "tidegate.job" -}}
{{- $values := .root.Values.weights | default dict }}
{{- $annotations := dict "helm.sh/hook" .hooks "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" "helm.sh/hook-output-log-policy" "hook-failed" }}
{{- $this := dict "root" .root "component" .component "suffix" (include "tidegate.suffix" (list .root .component)) "annotations" $annotations }}
apiVersion: batch/v1
kind: Job
metadata: {{- include "tidegate.metadata" $this | nindent 2 }}
spec:
  {{- /* The command waits by itself for what may pass. A refused checkpoint won't. */}}
  backoffLimit: 0
  activeDeadlineSeconds: {{ include "tidegate.jobSeconds" .root }}
  template:
    metadata:
      labels:
        {{- include "tidegate.selector" $this | nindent 8 }}
        {{- with $values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- /* Where gateways run, the image is already pulled. */}}
      {{- include "tidegate.podSpec" (dict "root" .root "values" (pick .root.Values.gateway "nodeSelector" "tolerations")) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: {{ .component }}
          {{- include "tidegate.image" .root | nindent 10 }}
          command: {{ toJson .command }}
          args:
            {{- range .args }}
            - {{ include "tidegate.literal" . }}
            {{- end }}
          env:
            - name: TIDEGATE_URL
              value: http://{{ include "tidegate.name" .root }}-control:{{ .root.Values.controlService.port }}
            {{- /* The gateways that it meets may still be the last revision's. */}}
            {{- if or .root.Values.models (include "tidegate.previous" (dict "root" .root "key" "fleets")) }}
            - {name: TIDEGATE_FLEET, value: {{ include "tidegate.fleet" .root | quote }}}
            {{- end }}
            {{- include "tidegate.secretEnv" (dict "root" .root "secrets" (dict "TIDEGATE_ADMIN_KEY" "adminKey")) | trim | nindent 12 }}
            {{- with .previous }}
            - name: PREVIOUS
              valueFrom:
                configMapKeyRef: {name: {{ include "tidegate.name" $.root }}-weights, key: {{ quote . }}, optional: true}
            {{- end }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext: {{- toYaml .root.Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "tidegate.jobSeconds" -}}
{{- int ((.Values.weights | default dict).timeoutSeconds | default 3600) -}}
{{- end }}

{{/* The start of this fleet's keys in the weights' ConfigMap. */}}
{{- define "tidegate.fleetKey" -}}
{{- include "tidegate.fleet" . | sha256sum | trunc 10 -}}
{{- end }}

{{/* What the live revision has under a key of the weights' ConfigMap. Takes root and key. */}}
{{- define "tidegate.previous" -}}
{{- $name := printf "%s-weights" (include "tidegate.name" .root) -}}
{{- lookup "v1" "ConfigMap" .root.Release.Namespace $name | dig "data" .key "" -}}
{{- end }}

{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
apiVersion: v1
kind: Pod
metadata: {{- include "tidegate.metadata" (dict "root" . "component" "test" "suffix" "test" "annotations" $hook) | nindent 2 }}
spec:
  {{- /* Where gateways run, the image is already pulled. */}}
  {{- include "tidegate.podSpec" (dict "root" . "values" (pick .Values.gateway "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "tidegate.image" . | nindent 6 }}
      command: [python, -c]
      args:
        - |
          {{- .Files.Get "files/call_models.py" | nindent 10 }}
      env:
        - name: TIDEGATE_URL
          value: http://{{ include "tidegate.name" . }}:{{ .Values.service.port }}
        {{- if .Values.models }}
        - {name: FLEETS, value: {{ include "tidegate.fleets" . | quote }}}
        {{- end }}
        {{- include "tidegate.secretEnv" (dict "root" . "secrets" (dict "TIDEGATE_API_KEY" "apiKey")) | trim | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}

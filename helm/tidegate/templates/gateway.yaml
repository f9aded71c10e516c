{{- include "tidegate.checkValues" . }}
{{- $values := deepCopy .Values.gateway }}
{{- include "tidegate.checkLifetime" (dict "name" "gateway" "values" $values "drain" (addf $values.drainDelay $values.drainTimeout)) }}
{{- $secrets := dict "TIDEGATE_API_KEY" "apiKey" "TIDEGATE_ADMIN_KEY" "adminKey" "TIDEGATE_WORKER_KEY" "workerKey" "TIDEGATE_REDIS_PASSWORD" "redisPassword" }}
{{- $this := dict "root" . "component" "gateway" "place" "gateway" "suffix" "gateway" "values" $values "secrets" $secrets }}
{{- $ofFirstModel := dict }}
{{- if .Values.models }}
{{- $ofFirstModel = pick $values.settings "tool-call-parser" "reasoning-parser" }}
{{- $_ := set $values "settings" (omit $values.settings "tool-call-parser" "reasoning-parser") }}
{{- end }}
{{- $keysFile := .Values.keysFile | default dict }}
{{- if not $values.topologySpreadConstraints }}
{{- $peers := dict "matchLabels" (include "tidegate.selector" $this | fromYaml) }}
{{- $_ := set $values "topologySpreadConstraints" (list (dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $peers)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tidegate.deploymentMetadata" $this | nindent 2 }}
spec:
  {{- with include "tidegate.replicas" $this }}
  {{ . }}
  {{- end }}
  {{- /* No gateway is ready before a worker has loaded its model. */}}
  progressDeadlineSeconds: {{ include "tidegate.workerDeadline" .Values.worker }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "tidegate.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "tidegate.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "tidegate.podSpec" $this | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $values.terminationGracePeriodSeconds }}
      containers:
        - name: gateway
          {{- include "tidegate.image" . | nindent 10 }}
          command: [tidegate, gateway]
          args:
            {{- include "tidegate.flags" $this | nindent 12 }}
            - --drain-delay={{ toJson $values.drainDelay }}
            {{- if $keysFile.existingSecret }}
            - --keys-file=/keys/keys.toml
            {{- end }}
            {{- if .Values.models }}
            {{- include "tidegate.modelFlags" (list . $ofFirstModel) | trim | nindent 12 }}
            {{- /* A gateway learns a lone name from its workers. */}}
            {{- else if and (kindIs "slice" .Values.servedModelName) (gt (len .Values.servedModelName) 1) }}
            - {{ printf "--served-model-name=%s" (toJson .Values.servedModelName) | quote }}
            {{- end }}
          env:
            {{- /* A change of model renames a fleet, and must not lose the routes. */}}
            - {name: TIDEGATE_ROUTES_NAME, value: {{ printf "%s.%s" .Release.Namespace .Release.Name | quote }}}
            {{- include "tidegate.redisEnv" . | nindent 12 }}
            {{- include "tidegate.secretEnv" $this | trim | nindent 12 }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $values.port }}}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            {{- toYaml $values.readinessProbe | nindent 12 }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $keysFile.existingSecret }}
            {{- /* The whole folder, since a subPath never sees a change. */}}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $keysFile.existingSecret }}
        - name: keys
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ $keysFile.key | default "keys.toml" | quote }}, path: keys.toml}]
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- include "tidegate.budget" $this }}

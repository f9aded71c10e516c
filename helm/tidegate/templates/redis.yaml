{{- /* It has no budget: with one pod, a budget either allows everything or blocks node drains for good. */}}
{{- if include "tidegate.ownRedis" . }}
{{- $values := .Values.redis }}
{{- /* redis-cli reads this variable by itself. */}}
{{- $secrets := dict "REDISCLI_AUTH" "redisPassword" }}
{{- $this := dict "root" . "component" "redis" "suffix" "redis" "values" $values "secrets" $secrets }}
apiVersion: v1
kind: Service
metadata: {{- include "tidegate.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "tidegate.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: {{ $values.port }}, targetPort: redis, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tidegate.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "tidegate.name" . }}-redis
  {{- /* Under the default policy, a pod that never became ready blocks the upgrade that would cure it. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tidegate.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "tidegate.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "tidegate.podSpec" $this | nindent 6 }}
      containers:
        - name: redis
          image: {{ $values.image | quote }}
          command: [redis-server]
          args:
            {{- /* Left alone, Redis listens on every address of both families. */}}
            {{- if not (has .Values.listenAddress (list "0.0.0.0" "::")) }}
            - --bind
            - {{ .Values.listenAddress | quote }}
            {{- end }}
            - --port
            - {{ $values.port | quote }}
            - --requirepass
            - $(REDISCLI_AUTH)
            - --dir
            - /data
            - --appendonly
            - "yes"
            {{- /* A pause or a commit that has returned must be on disk. */}}
            - --appendfsync
            - always
            {{- /* Gateways read this, and keep stored responses well below it. */}}
            - --maxmemory
            - $(MEMORY_LIMIT)
          env: {{- include "tidegate.secretEnv" $this | trim | nindent 12 }}
            - name: MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: {resource: limits.memory}
          ports:
            - {name: redis, containerPort: {{ $values.port }}}
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [redis-cli, -e, -p, {{ $values.port | quote }}, ping]
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
      {{- if not $values.persistence.enabled }}
      volumes:
        - {name: data, emptyDir: {}}
      {{- end }}
  {{- if $values.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $values.persistence.size | quote }}
  {{- end }}
{{- end }}

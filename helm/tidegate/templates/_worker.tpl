{{/*
One pool of workers: its Deployment and its budget. Takes
  root    its model's
  kind    worker or prefill, which is also its key in the values
  values  shaped like .Values.worker; flags that set the pool apart go in its settings
Every pool has the component "worker", so the workers' Service, monitor and policy cover them all.
*/}}
{{- define "tidegate.workerPool" -}}
{{- $values := deepCopy .values }}
{{- $pool := include "tidegate.suffix" (list .root .kind) }}
{{- $place := print (include "tidegate.place" .root) .kind }}
{{- include "tidegate.checkLifetime" (dict "name" $place "values" $values "drain" $values.drainTimeout) }}
{{- if and (gt (int $values.gpu.count) 1) (ne $values.engine "vllm") }}
{{- fail (printf "%s.gpu.count is %v, but the %s engine uses one GPU at most. Raise %s.replicas, or set worker.engine=vllm to split a model." $place $values.gpu.count $values.engine $place) }}
{{- end }}
{{- if $values.gpu.count }}
{{- $_ := set $values "tolerations" (append $values.tolerations (dict "key" $values.gpu.resource "operator" "Exists" "effect" "NoSchedule")) }}
{{- $_ := set $values "resources" (merge (dict "limits" (dict $values.gpu.resource $values.gpu.count)) $values.resources) }}
{{- end }}
{{- $secrets := dict "TIDEGATE_WORKER_KEY" "workerKey" "TIDEGATE_REDIS_PASSWORD" "redisPassword" "HF_TOKEN" "hubToken" }}
{{- $this := dict "root" .root "component" "worker" "kind" .kind "place" $place "pool" $pool "suffix" $pool "values" $values "secrets" $secrets }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tidegate.deploymentMetadata" $this | nindent 2 }}
spec:
  {{- with include "tidegate.replicas" $this }}
  {{ . }}
  {{- end }}
  minReadySeconds: {{ $values.minReadySeconds }}
  progressDeadlineSeconds: {{ include "tidegate.workerDeadline" $values }}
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
      {{- if eq $values.engine "vllm" }}
      initContainers:
        {{- include "tidegate.vllmContainer" $this | nindent 8 }}
      {{- end }}
      containers:
        {{- include "tidegate.workerContainer" $this | nindent 8 }}
      volumes:
        {{- include "tidegate.workerVolumes" $this | nindent 8 }}
{{- include "tidegate.budget" $this }}
{{- end }}

{{/* Without surge, a new worker waits for an old one's drain, then for its image, then for its model. */}}
{{- define "tidegate.workerDeadline" -}}
{{- add .terminationGracePeriodSeconds 600 .startupSeconds .minReadySeconds -}}
{{- end }}

{{- define "tidegate.workerContainer" -}}
{{- $all := .root.Values -}}
{{- $sidecar := eq .values.engine "vllm" -}}
- name: worker
  {{- include "tidegate.image" .root | nindent 2 }}
  command: [tidegate-worker]
  args:
    - {{ $all.model | quote }}
    {{- include "tidegate.flags" . | nindent 4 }}
    - --advertise=$(POD_IP)
    - --engine={{ .values.engine }}
    {{- if $all.prefill.replicas }}
    - --role={{ if eq .kind "prefill" }}prefill{{ else }}decode{{ end }}
    {{- end }}
    {{- if $sidecar }}
    - --upstream=http://127.0.0.1:{{ .values.vllm.port }}
    - --spool-dir=/spool
    {{- else }}
    {{- /* Not auto, under which a pod that can't use its GPU would quietly serve from the CPU. */}}
    - --device={{ if .values.gpu.count }}cuda{{ else }}cpu{{ end }}
    {{- end }}
    {{- with $all.revision }}
    - {{ printf "--revision=%s" . | quote }}
    {{- end }}
    {{- with include "tidegate.modelName" .root }}
    - {{ printf "--served-model-name=%s" . | quote }}
    {{- end }}
    {{- if and $all.checkpoints.existingClaim $all.checkpoints.confine }}
    - {{ printf "--weights-root=%s" $all.checkpoints.mountPath | quote }}
    {{- end }}
  env:
    - name: POD_IP
      valueFrom:
        fieldRef: {fieldPath: status.podIP}
    {{- include "tidegate.cacheEnv" . | nindent 4 }}
    {{- include "tidegate.redisEnv" .root | nindent 4 }}
    {{- include "tidegate.secretEnv" . | trim | nindent 4 }}
    {{- with .values.extraEnv }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  ports:
    - {name: http, containerPort: {{ .values.port }}}
  {{- /* A worker answers nothing until its model is loaded. */}}
  startupProbe:
    httpGet: {path: /health, port: http}
    periodSeconds: 5
    timeoutSeconds: 4
    failureThreshold: {{ div (add .values.startupSeconds 4) 5 }}
  {{- /* 503 once a step has outlasted --step-timeout. */}}
  livenessProbe:
    httpGet: {path: /live, port: http}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 3
  {{- /* 503 until it has joined and holds the fleet's weights. Blind to pauses, so that workers roll during one. */}}
  readinessProbe:
    httpGet: {path: /ready, port: http}
    periodSeconds: 5
    timeoutSeconds: 4
    failureThreshold: 3
  resources: {{- toYaml (ternary .values.vllm.sidecarResources .values.resources $sidecar) | nindent 4 }}
  securityContext: {{- toYaml $all.securityContext | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    {{- include "tidegate.workerMounts" . | nindent 4 }}
{{- end }}

{{/* The image is read-only, and libraries keep files in the home folder. */}}
{{- define "tidegate.cacheEnv" -}}
- {name: HOME, value: /tmp}
{{- /* torch looks the user's name up, and an image may not know the pod's uid. */}}
- {name: USER, value: tidegate}
- {name: HF_HOME, value: /cache/huggingface}
- {name: NUMBA_CACHE_DIR, value: /cache/numba}
- {name: TRITON_CACHE_DIR, value: /cache/triton}
{{- end }}

{{- define "tidegate.workerMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: shm, mountPath: /dev/shm}
- {name: cache, mountPath: /cache}
{{- if eq .values.engine "vllm" }}
- {name: spool, mountPath: /spool}
{{- end }}
{{- if .root.Values.checkpoints.existingClaim }}
- {name: checkpoints, mountPath: {{ .root.Values.checkpoints.mountPath | quote }}, readOnly: true}
{{- end }}
{{- with .values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "tidegate.workerVolumes" -}}
{{- $cache := .root.Values.modelCache -}}
- {name: tmp, emptyDir: {}}
{{- if eq .values.engine "vllm" }}
- {name: spool, emptyDir: {}}
{{- end }}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ .values.sharedMemory | quote }}}
- name: cache
  {{- if $cache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ $cache.existingClaim | quote }}}
  {{- else }}
  emptyDir: { {{- with $cache.sizeLimit }}sizeLimit: {{ quote . }}{{ end -}} }
  {{- end }}
{{- with .root.Values.checkpoints.existingClaim }}
- name: checkpoints
  {{- /* Read-only here too, or fsGroup would change the owner of the trainer's files. */}}
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
{{- end }}
{{- with .values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/*
vLLM, for a worker that is its sidecar. Takes what tidegate.workerContainer takes.
An init container that restarts is started before the worker and stopped after it, so vLLM outlasts the drain.
*/}}
{{- define "tidegate.vllmContainer" -}}
{{- $all := .root.Values -}}
{{- $vllm := .values.vllm -}}
{{- /* The kubelet can't reach the pod's loopback, so the probes run inside. */ -}}
{{- $probe := list "python3" "-c" (printf "import http.client as h; c = h.HTTPConnection('127.0.0.1', %v); c.request('GET', '/health'); assert c.getresponse().status == 200" $vllm.port) -}}
- name: vllm
  image: {{ $vllm.image | quote }}
  imagePullPolicy: {{ $all.image.pullPolicy }}
  restartPolicy: Always
  command: [vllm, serve]
  args:
    - {{ $all.model | quote }}
    {{- with $all.revision }}
    - {{ printf "--revision=%s" . | quote }}
    {{- end }}
    {{- if gt (int .values.gpu.count) 1 }}
    - --tensor-parallel-size={{ .values.gpu.count }}
    {{- end }}
    - --enable-scale-out
    - --enable-prompt-tokens-details
    - --max-logprobs=21
    {{- /* Strict tools need this backend, and a grammar that no reasoning parser holds back. */}}
    - --structured-outputs-config.backend=guidance
    - --structured-outputs-config.enable_in_reasoning=true
    {{- range $vllm.args }}
    - {{ quote . }}
    {{- end }}
    {{- /* Last, so that they win: vLLM's control routes have no key. */}}
    - --host=127.0.0.1
    - --port={{ $vllm.port }}
  env:
    - {name: VLLM_SERVER_DEV_MODE, value: "1"}
    - {name: VLLM_HOST_IP, value: 127.0.0.1}
    - {name: VLLM_NO_USAGE_STATS, value: "1"}
    - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
    {{- include "tidegate.cacheEnv" . | nindent 4 }}
    {{- include "tidegate.secretEnv" (dict "root" .root "secrets" (dict "HF_TOKEN" "hubToken")) | trim | nindent 4 }}
    {{- with .values.extraEnv }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  startupProbe:
    exec: {command: {{ toJson $probe }}}
    periodSeconds: 5
    timeoutSeconds: 4
    failureThreshold: {{ div (add .values.startupSeconds 4) 5 }}
  livenessProbe:
    exec: {command: {{ toJson $probe }}}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
  resources: {{- toYaml .values.resources | nindent 4 }}
  securityContext: {{- toYaml $all.securityContext | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    {{- include "tidegate.workerMounts" . | nindent 4 }}
{{- end }}

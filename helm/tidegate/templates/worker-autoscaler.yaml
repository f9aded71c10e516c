{{- define "tidegate.workerAutoscaler" }}
{{- with .Values.worker.autoscaling }}
{{- if .enabled }}
{{- $values := . }}
{{- $suffix := include "tidegate.suffix" (list $ "worker") }}
{{- $pool := dict "root" $ "component" "worker" "pool" $suffix "suffix" $suffix }}
{{- $series := include "tidegate.workerSeries" $ }}
{{- if $.Values.prefill.replicas }}
{{- $series = printf "%s,pod!~\"%s-prefill-.*\"" $series (include "tidegate.name" $) }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "tidegate.metadata" $pool | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "tidegate.name" $ }}-{{ $suffix }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: {{ .scaleUpSeconds }}
        scaleDown:
          stabilizationWindowSeconds: {{ .scaleDownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    {{- range $name, $target := dict "waiting" .targetWaiting "running" .targetRunning }}
    {{- $load := printf "vllm:num_requests_%s{%s}" $name $series }}
    - type: prometheus
      name: {{ $name }}
      metricType: AverageValue
      {{- with $values.authenticationRef }}
      authenticationRef:
        name: {{ quote . }}
      {{- end }}
      metadata:
        serverAddress: {{ required (printf "%[1]sworker.autoscaling needs %[1]sworker.autoscaling.prometheusAddress." (include "tidegate.place" $)) $values.prometheusAddress | quote }}
        threshold: {{ quote $target }}
        {{- with $values.authenticationRef }}
        authModes: {{ quote $values.authModes }}
        {{- end }}
        {{- /* No data is then an error, which holds the size, and not a load of zero. */}}
        ignoreNullValues: "false"
        {{- /* A pause fills the queue or empties it, whatever the demand. So it reads as exactly on target. */}}
        query: >-
          ({{ $target }} * count({{ $load }})
          and on() max(tidegate_paused{ {{- include "tidegate.fleetSeries" $ -}} }) == 1)
          or sum({{ $load }})
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- include "tidegate.forEachModel" (list . "tidegate.workerAutoscaler") }}

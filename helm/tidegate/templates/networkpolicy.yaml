{{- /* Ingress only: the hub, an external Redis and a trainer's address could be anywhere. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $values := .Values.networkPolicy }}
{{- $pods := dict }}
{{- range list "gateway" "worker" "redis" "test" "weights" "load" "unload" }}
{{- $labels := include "tidegate.selector" (dict "root" $ "component" .) | fromYaml }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- $http := list (dict "port" "http") }}

{{- $toGateways := dict "ports" $http }}
{{- if $values.clients }}
{{- $_ := set $toGateways "from" (concat (list $pods.test $pods.weights $pods.load $pods.unload) $values.clients $values.trainers $values.scrapers) }}
{{- end }}
{{- $rules := dict "gateway" (list $toGateways) }}

{{- /* Workers copy weights from each other, and join a broadcast on ports that they pick. */}}
{{- $_ := set $rules "worker" (list
  (dict "ports" $http "from" (prepend $values.scrapers $pods.gateway))
  (dict "from" (prepend $values.trainers $pods.worker))) }}

{{- if include "tidegate.ownRedis" . }}
{{- $_ := set $rules "redis" (list (dict "ports" (list (dict "port" "redis")) "from" (concat (list $pods.gateway $pods.worker) $values.redisClients))) }}
{{- end }}

{{- range $component, $ingress := $rules }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tidegate.metadata" (dict "root" $ "component" $component "suffix" $component) | nindent 2 }}
spec:
  {{- get $pods $component | toYaml | nindent 2 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $ingress | nindent 4 }}
{{- end }}
{{- end }}

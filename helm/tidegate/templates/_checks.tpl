{{/* Takes name, values, and drain: the seconds for which the process may go on after SIGTERM. */}}
{{- define "tidegate.checkLifetime" -}}
{{- /* The margin is for handing requests back and leaving the fleet. */ -}}
{{- $needed := addf .drain 5 -}}
{{- if lt (float64 .values.terminationGracePeriodSeconds) $needed -}}
{{- fail (printf "%s.terminationGracePeriodSeconds is %v, so Kubernetes would kill the pod while it drains. Set it to at least %v, or shorten %s.drainTimeout." .name .values.terminationGracePeriodSeconds $needed .name) -}}
{{- end -}}
{{- if not (or (regexMatch "[1-9]" (toString .values.rollingUpdate.maxSurge)) (regexMatch "[1-9]" (toString .values.rollingUpdate.maxUnavailable))) -}}
{{- fail (printf "%s.rollingUpdate allows neither a surge nor an unavailable pod, so no rollout could start." .name) -}}
{{- end -}}
{{- with .values.autoscaling -}}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas." $.name) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* What the schema can't say, or can't say clearly. */}}
{{- define "tidegate.checkValues" -}}
{{- if not .Values.image.repository -}}
{{- fail "image.repository is not set. No Tidegate image is published: build the repository's Dockerfile, push it, and pass --set image.repository=REGISTRY/tidegate. See docs/kubernetes.md." -}}
{{- end -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" (include "tidegate.name" .)) -}}
{{- fail "A Service's name must start with a letter and have no dots. Rename the release, or set fullnameOverride." -}}
{{- end -}}
{{- include "tidegate.checkModels" . -}}
{{- with .Values.externalRedis -}}
{{- if regexMatch "://[^/]*:[^/]*@|password=" .url -}}
{{- fail "externalRedis.url holds a password, which anyone who can read pods would see. Use secrets.redisPassword, or put the URL in externalRedis.existingSecret." -}}
{{- end -}}
{{- if and .url .existingSecret -}}
{{- fail "Set externalRedis.url or externalRedis.existingSecret, not both." -}}
{{- end -}}
{{- end -}}
{{- $owners := dict -}}
{{- range $name, $entry := .Values.secrets -}}
{{- if and $entry.value $entry.existingSecret -}}
{{- fail (printf "Set secrets.%s.value or secrets.%s.existingSecret, not both." $name $name) -}}
{{- end -}}
{{- if not $entry.existingSecret -}}
{{- with get $owners $entry.key -}}
{{- fail (printf "secrets.%s.key and secrets.%s.key are both %q, so they would be one secret." . $name $entry.key) -}}
{{- end -}}
{{- $_ := set $owners $entry.key $name -}}
{{- end -}}
{{- end -}}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecret (not .Values.ingress.host) -}}
{{- fail "ingress.tlsSecret needs ingress.host." -}}
{{- end -}}
{{- if and .Values.networkPolicy.enabled .Values.monitoring.serviceMonitor.enabled (not .Values.networkPolicy.scrapers) -}}
{{- fail "The NetworkPolicy would keep Prometheus from the workers. Name it in networkPolicy.scrapers." -}}
{{- end -}}
{{- end }}

{{- define "tidegate.checkModels" -}}
{{- $models := dict -}}
{{- include "tidegate.models" (list . $models) -}}
{{- $owners := dict -}}
{{- range $models -}}
{{- include "tidegate.checkModel" . -}}
{{- $owner := printf "%smodel" (include "tidegate.place" .) -}}
{{- $names := .Values.adapters | default dict | keys -}}
{{- $names = append $names (include "tidegate.servedName" .) -}}
{{- if kindIs "slice" .Values.servedModelName -}}
{{- $names = concat $names .Values.servedModelName -}}
{{- end -}}
{{- range $name := uniq $names -}}
{{- with get $owners $name -}}
{{- fail (printf "%s and %s would both answer to %q. Give one another servedModelName, or rename its adapter." . $owner $name) -}}
{{- end -}}
{{- $_ := set $owners $name $owner -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes a model's root. */}}
{{- define "tidegate.checkModel" -}}
{{- $place := include "tidegate.place" . -}}
{{- $longestName := printf "%s-%s" (include "tidegate.name" .) (include "tidegate.suffix" (list . "weights")) -}}
{{- if gt (len $longestName) 63 -}}
{{- fail (printf "%s is over the 63 characters that a job's name may have. Shorten the key models.%s, or set fullnameOverride." $longestName .Key) -}}
{{- end -}}
{{- if eq .Values.worker.engine "vllm" -}}
{{- if .Values.prefill.replicas -}}
{{- fail (printf "The vllm engine can't hand off KV, so %sprefill.replicas must be 0." $place) -}}
{{- end -}}
{{- if has (lower (toString (get (.Values.worker.settings | default dict) "deterministic"))) (list "true" "1" "yes" "on") -}}
{{- fail (printf "%sworker.settings.deterministic needs the torch engine." $place) -}}
{{- end -}}
{{- if eq (int .Values.worker.port) (int .Values.worker.vllm.port) -}}
{{- fail (printf "%[1]sworker.vllm.port must differ from %[1]sworker.port." $place) -}}
{{- end -}}
{{- end -}}
{{- with .Values.weights -}}
{{- if ne (empty .source) (has (toString .version) (list "" "<nil>")) -}}
{{- fail (printf "Set both %[1]sweights.source and %[1]sweights.version, or neither." $place) -}}
{{- end -}}
{{- end -}}
{{- end }}

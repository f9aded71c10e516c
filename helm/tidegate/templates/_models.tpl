{{/*
Fills a dict with a root for each model: the first under "", and those of .Values.models under their keys.
Each has the values of a release of that model alone, so the templates that make a model's objects know only one.
A root's Key is its key. Takes a list of the real root and the dict.
*/}}
{{- define "tidegate.models" -}}
{{- $root := first . -}}
{{- $roots := last . -}}
{{- $_ := set $roots "" $root -}}
{{- /* With --reuse-values, a release of an older chart has no `models`. */ -}}
{{- range $key, $entry := $root.Values.models | default dict -}}
  {{- /* A model takes the first's values, less those that describe that model or its load. */ -}}
  {{- $values := omit (deepCopy $root.Values) "adapters" -}}
  {{- $_ := set $values "revision" "" -}}
  {{- $_ := set $values "servedModelName" "" -}}
  {{- $_ := set $values "weights" (omit ($values.weights | default dict) "source" "version" "revision") -}}
  {{- $_ := set $values.prefill "replicas" 0 -}}
  {{- with $values.worker -}}
    {{- $_ := set . "replicas" 1 -}}
    {{- $_ := set . "settings" (omit .settings "max-model-len" "model-impl" "enable-lora" "lora-modules" "enable-return-routed-experts") -}}
    {{- $_ := set .autoscaling "enabled" false -}}
    {{- $_ := set .gpu "count" (min 1 .gpu.count) -}}
    {{- $_ := set .vllm "args" list -}}
  {{- end -}}
  {{- $values = mergeOverwrite $values (deepCopy $entry) -}}
  {{- $_ := set $roots $key (dict "Key" $key "Values" $values "Release" $root.Release "Chart" $root.Chart "Files" $root.Files) -}}
{{- end -}}
{{- end }}

{{/* What a template makes of each model's root, as YAML documents. Takes a list of the root and that template's name. */}}
{{- define "tidegate.forEachModel" -}}
{{- $roots := dict }}
{{- include "tidegate.models" (list (first .) $roots) }}
{{- range $roots }}
---
{{- include (last $) . }}
{{- end }}
{{- end }}

{{/* The end of the name of one of a model's objects, such as worker-embedder. Takes a list of its root and a word. */}}
{{- define "tidegate.suffix" -}}
{{- list (last .) (first .).Key | compact | join "-" -}}
{{- end }}

{{/* Where the user has written a model's values, for messages. */}}
{{- define "tidegate.place" -}}
{{- with .Key }}models.{{ . }}.{{ end -}}
{{- end }}

{{/* What requests give as `model`, and workers' series have as model_name. */}}
{{- define "tidegate.servedName" -}}
{{- include "tidegate.modelName" . | default .Values.model -}}
{{- end }}

{{/* Every model's fleet, with spaces between. */}}
{{- define "tidegate.fleets" -}}
{{- $roots := dict -}}
{{- include "tidegate.models" (list . $roots) -}}
{{- $fleets := list -}}
{{- range $roots -}}
{{- $fleets = append $fleets (include "tidegate.fleet" .) -}}
{{- end -}}
{{- join " " $fleets -}}
{{- end }}

{{/* What a gateway is told of each of several models. Takes a list of the root and the first model's own settings. */}}
{{- define "tidegate.modelFlags" -}}
{{- $root := first . }}
{{- $known := ($root.Files.Get "files/flags.yaml" | fromYaml).model }}
{{- $roots := dict }}
{{- include "tidegate.models" (list $root $roots) }}
{{- range $key, $model := $roots }}
{{- $fleet := include "tidegate.fleet" $model }}
{{- $settings := last $ }}
{{- if $key }}
{{- $settings = dig $key "gateway" "settings" dict $root.Values.models }}
- --fleet={{ $fleet }}
{{- end }}
{{- /* With its name, a gateway can tell a model that is still loading from an unknown one. */}}
{{- $names := $model.Values.servedModelName | default $model.Values.model }}
- {{ printf "--per-fleet=%s:served-model-name=%s" $fleet (include "tidegate.text" $names) | quote }}
{{- range $flag, $value := $settings }}
{{- $place := printf "%sgateway.settings.%s" (include "tidegate.place" $model) $flag }}
{{- if not (hasKey $known $flag) }}
{{- fail (printf "%s can't differ by model. These can: %s." $place (keys $known | sortAlpha | join ", ")) }}
{{- end }}
{{- $takes := get $known $flag }}
{{- $argument := include "tidegate.argument" (dict "place" $place "flag" $flag "value" $value "takes" $takes) }}
{{- if eq (toString $takes) "switch" }}
{{- $argument = printf "%s=%v" $flag $value }}
{{- end }}
- {{ printf "--per-fleet=%s:%s" $fleet (trimPrefix "--" $argument) | quote }}
{{- end }}
{{- end }}
{{- end }}

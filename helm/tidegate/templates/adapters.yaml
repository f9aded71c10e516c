{{- define "tidegate.adapterJobs" }}
{{- $adapters := .Values.adapters | default dict }}
{{- $key := printf "%s-adapters" (include "tidegate.fleetKey" .) }}
{{- $wait := printf "--wait=%s" (include "tidegate.jobSeconds" .) }}
{{- $isEnabled := eq (toString (get .Values.worker.settings "enable-lora")) "true" }}
{{- if and $adapters (not $isEnabled) }}
{{- fail (printf "%[1]sadapters need %[1]sworker.settings.enable-lora=true." (include "tidegate.place" .)) }}
{{- end }}

{{- if $adapters }}
{{- /* The script's arguments are each adapter's name, source and label. */}}
{{- $script := printf `while test $# -gt 0; do tidegate load %s ${3:+"--version=$3"} -- "$1" "$2" || exit; shift 3; done` $wait }}
{{- $args := list $script "load" }}
{{- range $name, $adapter := $adapters }}
{{- $args = concat $args (list $name $adapter.source (include "tidegate.text" (dig "version" "" $adapter))) }}
{{- end }}
---
{{- include "tidegate.job" (dict "root" . "component" "load" "hooks" "post-install,post-upgrade,post-rollback" "command" (list "sh" "-c") "args" $args) }}
{{- end }}

{{- /* Only before a revision is applied does the ConfigMap still list the adapters of the last one. */}}
{{- $dropped := include "tidegate.previous" (dict "root" . "key" $key) | splitList " " | compact }}
{{- range keys $adapters }}
{{- $dropped = without $dropped . }}
{{- end }}
{{- if or $isEnabled $dropped }}
{{- /* Adapters that the chart didn't load, such as a trainer's, are left alone. The arguments are those to keep. */}}
{{- $script := printf `for name in $PREVIOUS; do case " $* " in *" $name "*) ;; *) tidegate unload %s --if-loaded -- "$name" || exit ;; esac; done` $wait }}
{{- $args := concat (list $script "unload") (keys $adapters | sortAlpha) }}
{{- $hooks := ternary "pre-rollback" "pre-upgrade,pre-rollback" (empty $dropped) }}
---
{{- include "tidegate.job" (dict "root" . "component" "unload" "hooks" $hooks "command" (list "sh" "-c") "args" $args "previous" $key) }}
{{- end }}
{{- end }}
{{- include "tidegate.forEachModel" (list . "tidegate.adapterJobs") }}

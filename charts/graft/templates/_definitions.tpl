{{/* LoRAX's name and selector, which Kubernetes would not let an upgrade change. */}}
{{- define "graft.name" -}}
{{ printf "lorax-%s" .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "graft.selector" -}}
app: {{ include "graft.name" . }}
{{- end }}

{{/* Takes the root and further labels, which cannot replace the selector's. */}}
{{- define "graft.labels" -}}
{{- $root := first . }}
{{- $usual := dict "app.kubernetes.io/name" (include "graft.name" $root) "app.kubernetes.io/instance" $root.Release.Name }}
{{- $selector := include "graft.selector" $root | fromYaml }}
{{- include "graft.textMap" (mergeOverwrite $usual (last . | default dict) $selector) }}
{{- end }}

{{/* A value as a quoted string. toString would write 1000000 as 1e+06. */}}
{{- define "graft.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}

{{- define "graft.textMap" -}}
{{- $lines := list }}
{{- range $key, $value := . }}
{{- $lines = append $lines (printf "%q: %s" $key (include "graft.text" $value)) }}
{{- end }}
{{- join "\n" $lines }}
{{- end }}

{{/* Takes the user's fields, a path and a number of failures. A probe can have only one kind of check. */}}
{{- define "graft.probe" -}}
{{- $given := .given | default dict }}
{{- $probe := dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" .failures }}
{{- if not (pick $given "exec" "tcpSocket" "grpc") }}
{{- $_ := set $probe "httpGet" (dict "path" .path "port" "http") }}
{{- end }}
{{- mergeOverwrite $probe $given | toYaml }}
{{- end }}

{{- define "graft.claim" -}}
{{- if and .Values.cache.existingClaim .Values.cache.claim.create }}
{{- fail "cache.existingClaim and cache.claim.create are both set: drop one." }}
{{- else if .Values.cache.claim.create }}
{{- include "graft.name" . }}-cache
{{- else }}
{{- .Values.cache.existingClaim }}
{{- end }}
{{- end }}

{{/* Not empty if the chart's own claim can be mounted on one node only. */}}
{{- define "graft.claimIsForOneNode" -}}
{{- if and .Values.cache.claim.create (not (has "ReadWriteMany" .Values.cache.claim.accessModes)) }}true{{ end }}
{{- end }}

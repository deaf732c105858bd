{{- with .Values.disruptionBudget }}
{{- if .enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "graft.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "graft.labels" (list $ dict) | nindent 4 }}
spec:
  {{- if ne (toJson .minAvailable) "null" }}
  minAvailable: {{ .minAvailable }}
  {{- else }}
  maxUnavailable: {{ .maxUnavailable }}
  {{- end }}
  {{- /* A pod that cannot start must not hold up the draining of its node. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "graft.selector" $ | nindent 6 }}
{{- end }}
{{- end }}

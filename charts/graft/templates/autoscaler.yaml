{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "graft.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "graft.labels" (list $ dict) | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "graft.name" $ }}
  {{- pick . "minReplicas" "maxReplicas" "metrics" "behavior" | toYaml | nindent 2 }}
{{- end }}
{{- end }}

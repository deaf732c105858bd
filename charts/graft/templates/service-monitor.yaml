{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "graft.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "graft.labels" (list $ .additionalLabels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "graft.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      {{- with .apiKeySecret }}
      authorization:
        credentials: {{- toYaml . | nindent 10 }}
      {{- end }}
{{- end }}
{{- end }}

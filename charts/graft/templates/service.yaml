apiVersion: v1
kind: Service
metadata:
  name: {{ .Values.service.name | default (include "graft.name" .) }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "graft.labels" (list . .Values.service.additionalLabels) | nindent 4 }}
  {{- with .Values.service.additionalAnnotations }}
  annotations: {{- include "graft.textMap" . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.serviceType }}
  selector: {{- include "graft.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http

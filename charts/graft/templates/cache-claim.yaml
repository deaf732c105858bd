{{- with .Values.cache.claim }}
{{- if .create }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "graft.claim" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "graft.labels" (list $ dict) | nindent 4 }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- if kindIs "string" .storageClassName }}
  storageClassName: {{ .storageClassName | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .size }}
{{- end }}
{{- end }}

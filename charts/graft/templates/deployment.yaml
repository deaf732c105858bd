{{- $values := .Values.deployment }}
{{- $port := 8000 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "graft.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "graft.labels" (list . $values.additionalLabels) | nindent 4 }}
  {{- with $values.additionalAnnotations }}
  annotations: {{- include "graft.textMap" . | nindent 4 }}
  {{- end }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  {{- if $values.updateStrategy }}
  strategy: {{- toYaml $values.updateStrategy | nindent 4 }}
  {{- else if include "graft.claimIsForOneNode" . }}
  {{- /* A new pod on another node would wait for the old pod's volume for ever. */}}
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  {{- end }}
  {{- /* As long as the start-up probe waits. */}}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- include "graft.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "graft.labels" (list . $values.additionalPodLabels) | nindent 8 }}
      {{- $annotations := dict }}
      {{- if .Values.metrics.annotations }}
      {{- $annotations = dict "prometheus.io/scrape" true "prometheus.io/port" $port "prometheus.io/path" "/metrics" }}
      {{- end }}
      {{- with mergeOverwrite $annotations ($values.additionalPodAnnotations | default dict) }}
      annotations: {{- include "graft.textMap" . | nindent 8 }}
      {{- end }}
    spec:
      {{- /* Flags are read from the environment, where a Service named "master" would set MASTER_PORT. */}}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $values.drain.delaySeconds $values.drain.timeoutSeconds }}
      {{- with $values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "serviceAccountName" "tolerations" "topologySpreadConstraints" }}
      {{- with get $values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: lorax
          {{- $tag := include "graft.text" ($values.image.tag | default .Chart.AppVersion) | trimAll "\"" }}
          image: {{ printf "%s:%s" $values.image.repository $tag | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            {{- range $values.args }}
            {{- if and (has .name (list "--port" "-p")) (ne (int .value) $port) }}
            {{- fail (printf "The pods listen on port %d: drop %s from deployment.args, and set service.port." $port .name) }}
            {{- end }}
            - {{ .name | quote }}
            {{- /* false and 0 are values. */}}
            {{- if not (has (toJson .value) (list "null" "\"\"")) }}
            - {{ include "graft.text" .value }}
            {{- end }}
            {{- end }}
          env:
            - name: PORT
              value: {{ $port | quote }}
            {{- range $values.env }}
            {{- if and (eq .name "PORT") (ne (int .value) $port) }}
            {{- fail (printf "The pods listen on port %d: drop PORT from deployment.env, and set service.port." $port) }}
            {{- end }}
            - name: {{ .name | quote }}
              {{- if .valueFrom }}
              valueFrom: {{- toYaml .valueFrom | nindent 16 }}
              {{- else if ne (toJson .value) "null" }}
              value: {{ include "graft.text" .value }}
              {{- end }}
            {{- end }}
          {{- with pick $values "envFrom" "resources" "securityContext" }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ $port }}
          startupProbe:
            {{- include "graft.probe" (dict "given" $values.startupProbe "path" "/health" "failures" 720) | nindent 12 }}
          livenessProbe:
            {{- /* The port is closed while a router that died starts again with its shards. */}}
            {{- include "graft.probe" (dict "given" $values.livenessProbe "path" "/health" "failures" 24) | nindent 12 }}
          readinessProbe:
            {{- include "graft.probe" (dict "given" $values.readinessProbe "path" "/ready" "failures" 2) | nindent 12 }}
          {{- with $values.drain.delaySeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ include "graft.text" . }}]
          {{- end }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- with $values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- with include "graft.claim" . }}
          persistentVolumeClaim:
            claimName: {{ . | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: { medium: Memory }
        - name: tmp
          emptyDir: {}
        {{- with $values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

# Every value of LoRAX's chart has the same name here. docs/guides/kubernetes.md lists the differences.

deployment:
  # Not used with autoscaling.
  replicas: 1
  updateStrategy: {}

  image:
    # Where you pushed the image that the Dockerfile builds.
    repository: graft
    # Empty means the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  imagePullSecrets: []

  # The flags of docs/reference/flags.md. A flag without a value is passed alone.
  args:
    - name: --model-id
      value: mistralai/Mistral-7B-Instruct-v0.1
  # As in a container's spec, so valueFrom can take HF_TOKEN or API_KEY from a Secret.
  env: []
  envFrom: []

  # For CPUs, set both counts to null.
  resources:
    limits:
      nvidia.com/gpu: 1
    requests:
      nvidia.com/gpu: 1

  # Fields given here replace those of the chart's own probes.
  startupProbe: {}
  livenessProbe: {}
  readinessProbe: {}

  drain:
    # A stopping pod takes new requests for this long, while the cluster stops sending them.
    delaySeconds: 10
    # Then it has this long before it is killed. Graft gives open requests 90 s.
    timeoutSeconds: 100

  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  securityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
  serviceAccountName: ""

  # For local adapters, or a file for --adapter-names.
  volumes: []
  volumeMounts: []

  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

  additionalLabels: {}
  additionalAnnotations: {}
  additionalPodLabels: {}
  additionalPodAnnotations: {}

service:
  name: lorax
  serviceType: ClusterIP
  port: 80
  additionalLabels: {}
  additionalAnnotations: {}

# /data holds weights, adapters and compiled kernels. With neither claim, each pod starts with an empty one.
cache:
  existingClaim: ""
  claim:
    create: false
    size: 200Gi
    # Null means the cluster's default.
    storageClassName: null
    accessModes: [ReadWriteMany]

disruptionBudget:
  enabled: true
  maxUnavailable: 1
  # If set, it takes the place of maxUnavailable.
  minAvailable: null

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # This one needs an adapter that serves Prometheus's series to the custom metrics API.
  metrics:
    - type: Pods
      pods:
        metric:
          name: lorax_queue_length
        target:
          type: AverageValue
          averageValue: "4"
  # A replica takes minutes to start, so it is given up slowly.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900

metrics:
  # Sets the prometheus.io annotations on the pods.
  annotations: false
  # For the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 15s
    additionalLabels: {}
    # With an API key, /metrics needs it too: the name and key of a Secret that holds it.
    apiKeySecret: {}

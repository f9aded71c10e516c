# docs/kubernetes.md explains how these values work together. values.schema.json refuses unknown ones.

image:
  # Required. No image is published: build the repository's Dockerfile and push it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # sha256:...; wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A hub id, or a folder on a volume that the workers mount.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Branch, tag or commit of a hub model. Name a commit: if a branch moves, a later pod has to copy the fleet's weights
# from a peer, and with no peer left the fleet goes on with the new ones, under a new label.
revision: ""
# The model's name in the API, or a list of that name and its aliases. Default: `model`.
servedModelName: ""
# The start of the fleet's name in Redis. Default: <namespace>.<release>. A hash of the four values above
# is always appended. A new name gives a fleet on the boot weights, with no pause and no updates.
fleet: ""

# Other weights for that model. A job rolls them out after each install, upgrade and rollback, and restarts no pod.
weights:
  # A hub id, or a folder that the workers can read. Without one, the fleet has the weights of `model`, or a trainer's.
  source: ""
  # Their label in replies.
  version: ""
  # Branch, tag or commit of a hub id.
  revision: ""
  # For the fleet to start, and for the rollout. Give Helm's --timeout as long. These three hold for the jobs of
  # `adapters` too.
  timeoutSeconds: 3600
  podLabels: {}
  podAnnotations: {}

# LoRA adapters, by the name that requests give as `model`. They need worker.settings.enable-lora. A job loads them after
# each install, upgrade and rollback, and another unloads those that are no longer listed. Neither restarts a pod.
#   pirate: {source: org/pirate-lora, version: v3}    # a hub id or a folder; and optionally a label
adapters: {}

# Further models behind the same gateways, each with a fleet and workers of its own. Adding or removing one replaces
# the gateways, and no other model's workers. The key goes into the names of its objects and its fleet.
#   embedder:
#     model: sentence-transformers/all-MiniLM-L6-v2
#     worker: {gpu: {count: 0}}
# An entry may also have revision, servedModelName, fleet, weights, adapters, prefill and gateway.settings. Its `worker`
# goes over the one below, from which it takes all but replicas, autoscaling.enabled, vllm.args, GPUs beyond one, and
# the settings max-model-len, model-impl, enable-lora, lora-modules and enable-return-routed-experts.
models: {}

# The start of every object's name. Default: the release's name, with "-tidegate" unless it has that.
fullnameOverride: ""
# Where the containers listen. "::" on a cluster with IPv6.
listenAddress: 0.0.0.0

# Each comes from `existingSecret` under `key`, or else from `value`. With neither, it is generated at the
# first install and kept by upgrades. Tools that only render (helm template, Argo CD) can't see what was
# generated before, so give them existing Secrets.
secrets:
  # For inference.
  apiKey: {value: "", existingSecret: "", key: api-key}
  # For pauses, updates and /status.
  adminKey: {value: "", existingSecret: "", key: admin-key}
  # Between gateways and workers.
  workerKey: {value: "", existingSecret: "", key: worker-key}
  # Never generated for an external Redis.
  redisPassword: {value: "", existingSecret: "", key: redis-password}
  # For gated models. Never generated.
  hubToken: {value: "", existingSecret: "", key: hub-token}

# A Secret with a keys file, which gives callers names, keys and shares: see docs/sharing.md. Gateways follow its
# changes without a restart. Its keys work beside the two above.
keysFile: {existingSecret: "", key: keys.toml}

gateway:
  # Ignored with autoscaling.
  replicas: 2
  port: 8000
  # More flags of `tidegate gateway`, without their dashes, such as {max-n: 64, log-level: debug}.
  settings: {}
  # Seconds to serve on after SIGTERM, while load balancers catch up.
  drainDelay: 5
  # Seconds that streams then get to finish.
  drainTimeout: 300
  # At least drainDelay + drainTimeout + 5.
  terminationGracePeriodSeconds: 320
  # The main Service drops a gateway about periodSeconds * failureThreshold after a pause begins, and
  # rides out the commit of a rollout. GKE's Ingress copies this probe, and needs a timeout within the period.
  readinessProbe: {periodSeconds: 3, timeoutSeconds: 3, failureThreshold: 2}
  rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  budget: {enabled: true, maxUnavailable: 1}
  # A HorizontalPodAutoscaler. It needs the metrics API.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Per cent of the CPU request. A gateway process uses one core at most.
    targetCPUUtilization: 70
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Default: spread over nodes where possible.
  topologySpreadConstraints: []
  priorityClassName: ""

worker:
  # torch; vllm, for models that need several GPUs; or simulated, for load tests with no model arithmetic.
  engine: torch
  # With the vllm engine each pod runs vLLM, which gets `gpu` and `resources`, and the worker as its sidecar.
  # That needs Kubernetes 1.29 or newer.
  vllm:
    image: vllm/vllm-openai:v0.32.0
    # On the pod's loopback only.
    port: 8002
    # More arguments of `vllm serve`, such as [--max-model-len=8192]. Trainers that use vLLM's own NCCL format
    # need --weight-transfer-config here. Set settings.step-timeout above the time that a reload takes.
    args: []
    sidecarResources:
      requests: {cpu: "1", memory: 4Gi}
  # Ignored with autoscaling.
  replicas: 1
  port: 8001
  # More flags of `tidegate-worker`, without their dashes, such as {max-model-len: 8192, deterministic: true}.
  settings: {}
  gpu:
    # Only vLLM takes more than one, and splits the model over them. With 0 the worker runs on the CPU.
    count: 1
    # Also tolerated as a taint.
    resource: nvidia.com/gpu
  runtimeClassName: ""
  # Seconds that a worker gets to download and load its model.
  startupSeconds: 1800
  # Seconds that a rollout waits after each new worker holds the fleet's weights.
  minReadySeconds: 30
  # Seconds that requests get to finish after SIGTERM. The rest move to other workers.
  drainTimeout: 300
  # At least drainTimeout + 5.
  terminationGracePeriodSeconds: 320
  # A surge needs a spare GPU, and without one the rollout never starts.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  budget: {enabled: true, maxUnavailable: 1}
  # A KEDA ScaledObject. It needs KEDA, and a Prometheus that scrapes as monitoring.serviceMonitor does.
  autoscaling:
    enabled: false
    prometheusAddress: ""
    # Name of a KEDA TriggerAuthentication for that Prometheus, and the modes that it provides.
    authenticationRef: ""
    authModes: bearer
    minReplicas: 1
    maxReplicas: 4
    # Queued choices per worker.
    targetWaiting: 16
    # Running choices per worker. It keeps busy workers whose queues are empty.
    targetRunning: 128
    # Long enough for the queue that a `keep` pause leaves behind to clear.
    scaleUpSeconds: 60
    scaleDownSeconds: 600
  # A GPU without room for a second copy of the weights stages updates in host memory, and a level 1 sleep keeps
  # the weights there. If you use either, add the weights' size to the request: 16Gi for an 8B model.
  # Without modelCache.existingClaim, the model and each update from the hub are downloaded to ephemeral storage.
  resources:
    requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
  # Size of /dev/shm, which NCCL uses. What is used counts as the container's memory.
  sharedMemory: 2Gi
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

# Workers that only compute prompts, so that long ones don't stall running streams. They take the values of
# `worker`, over which settings, gpu, resources, nodeSelector, tolerations and affinity may be set here.
prefill:
  replicas: 0

# Downloaded models and compiled kernels.
modelCache:
  # A claim that every worker can write. Without one, each new pod downloads the model again.
  existingClaim: ""
  # Of a pod's own cache.
  sizeLimit: ""

# Where a trainer writes checkpoints. Workers mount it read-only.
checkpoints:
  existingClaim: ""
  mountPath: /checkpoints
  # Read updates from this volume only, which also rules out hub ids.
  confine: true

# Naming either replaces the chart's own Redis.
externalRedis:
  # redis://, rediss:// or redis+sentinel:// (or valkey for redis), with no password: that is secrets.redisPassword.
  url: ""
  # A Secret with the whole URL, which may hold passwords.
  existingSecret: ""
  key: redis-url

# The chart's own Redis: one pod, off the token path.
redis:
  image: redis:7.2-alpine
  port: 6379
  # A fleet that loses this data together with its pods comes back ready on the boot weights.
  # Kubernetes refuses changes to these after the install.
  persistence:
    enabled: true
    size: 1Gi
    # Default: the cluster's.
    storageClass: ""
  # Stored responses and episodes take up to 128 MiB a fleet, and never over a third of this limit.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

# For clients. It has no endpoints during a pause or a long update.
service:
  type: ClusterIP
  port: 8000
  annotations: {}

# For trainers and operators. It keeps its endpoints, so that /resume arrives.
controlService:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # For httpRoute too. Inference only: /metrics needs no key, and control belongs on the control Service.
  paths: [/v1, /inference, /tokenize, /detokenize, /tokenizer_info, /classify, /rerank, /score, /v2/rerank]
  # Name of a TLS Secret for the host.
  tlsSecret: ""
  # What streams need from ingress-nginx. Give another controller its own equivalents, or use httpRoute.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-http-version: "1.1"
    # A reply that is not streamed is silent until it is whole.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 64m

# An HTTPRoute of the Gateway API for ingress.paths, with no limit on a request's time.
httpRoute:
  enabled: false
  # Required. The Gateways that it attaches to, such as [{name: public, namespace: edge}].
  parentRefs: []
  hostnames: []
  annotations: {}
  # For GKE's Gateway controller, which takes its timeout and its health check from policies of its own.
  gke: false

# Limits who may connect to the pods. Each list holds NetworkPolicy peers.
networkPolicy:
  enabled: false
  # May reach gateways. Empty means anyone.
  clients: []
  # May reach gateways, and workers on every port, since a weight broadcast picks its own.
  trainers: []
  # May reach gateways' and workers' HTTP ports, for /metrics.
  scrapers: []
  # May reach the chart's Redis, to watch the ready key.
  redisClients: []

monitoring:
  # These two need the Prometheus Operator. Its selectors decide which labels they need.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # A pause longer than this is taken for a trainer that died.
    longestPause: 30m
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# The pods never call Kubernetes. The account is there for cloud identities.
serviceAccount:
  create: true
  # Default: the chart's own if it is created, else the namespace's default.
  name: ""
  annotations: {}

# For every pod. These meet the `restricted` Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For CPUs. Add `-f values-gpu.yaml` for GPUs. docs/deployment.md shows how to install it.

image:
  repository: ""  # Where you pushed the image that the Dockerfile builds.
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

models:
  # A PersistentVolumeClaim that holds the bundle. With store.url, pods on several nodes mount it, so it must be
  # ReadOnlyMany or ReadWriteMany. Retraining needs ReadWriteMany, and a root that user 10001 may write:
  # fsGroup is not applied to such volumes by default.
  claim: ""
  bundle: current  # The bundle's directory on it.

store:
  url: ""  # Valkey, with no password in it. Empty means SQLite, which allows one replica.
  caSecret: ""  # A Secret whose ca.crt signed Valkey's certificate.
  # Whether pods refuse to start on an empty store, as after a lost volume or with a mistyped url.
  # `auto` lets `helm install` make the store, and requires it from the first upgrade on. `helm template` knows
  # of no upgrades, so there set it to true. Set it to false for an upgrade that is to begin an empty store.
  require: auto
  sqlite:
    size: 20Gi
    storageClass: ""  # Must give a block device, not a network file system.

# Name a Secret with the keys app-token, admin-token and store-password, or give the values here.
# Only the app token is needed; retraining needs the admin's too. After changing your own Secret, restart the pods.
secrets:
  existing: ""
  appToken: ""
  adminToken: ""
  storePassword: ""

tls:
  secret: ""  # A Secret with tls.crt, tls.key and, for retraining, ca.crt and the name NAME.NAMESPACE.svc.

replicas: 1
workers: 1  # In each pod. Envoy routes users to pods, not to workers, so prefer more pods.
frontends: 0  # For a GPU: processes that take the calls, and feed one engine. Request a core for each.
device: cpu
cacheBytes: 1GiB  # For each pod.
drainSeconds: 10
env: {}  # Other settings, such as CKV_RETENTION_DAYS: "365".

resources:
  requests: {cpu: "1", memory: 3Gi}
  limits: {memory: 3Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

service:
  type: ClusterIP
  port: 50051

# A second Service, NAME-http, for calls as JSON. It leads straight to the pods, even with Envoy.
http:
  enabled: false
  port: 8080
  origins: []  # Web pages that may call it. Read docs/http.md first.

# With it the Service leads to Envoy, which sends each user to one replica. It speaks plain text, so it cannot be
# used with tls.secret. Its image needs bash, for the hook that drains a stopping pod.
envoy:
  enabled: false
  image: envoyproxy/envoy:v1.40.2
  replicas: 2
  concurrency: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 512Mi}

# Needs the metrics of deploy/prometheus-adapter.yaml. Targets are averages over the pods.
# It knows nothing of memory, so minReplicas must hold your active users.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  requestsPerSecond: 400  # `ckv size` gives this for your model and hardware.
  queueLength: 32

disruptionBudget:
  maxUnavailable: 1

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# A CronJob that runs files/retrain.sh. With SQLite it runs on the server's node.
retraining:
  enabled: false
  schedule: "0 3 * * *"  # In UTC.
  retrainDays: 28  # Until the encoder is this old the job is a refresh, which keeps all codes. 0 always retrains.
  testHours: 3  # The newest events, on which the two models are compared.
  maxDrop: 0.05
  trainArgs: []
  deadlineSeconds: 43200
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}

# One GPU with 80 GB for each pod, and an image built with `--target gpu`.

image:
  tag: 0.1.0-gpu

device: cuda
# The whole arena is allocated at the start, and a swap holds two, so this is under half the GPU's memory.
cacheBytes: 32GiB

resources:
  # Users' seen items and bookkeeping stay on the host.
  requests: {cpu: "2", memory: 32Gi}
  limits: {memory: 32Gi, nvidia.com/gpu: 1}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# With SQLite the job runs on the server's node, which then needs a second GPU.
retraining:
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}

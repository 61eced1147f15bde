# A GPU pool that sleeps when idle with a CPU pool that answers meanwhile, a large model on four
# H100s with a prefill pool, a KV cache that outlives its pods, API keys, an Ingress and monitoring.
config:
  models:
    - name: chat
      source: Qwen/Qwen3-8B
      aliases: [default]
      context_length: 16384
      pools:
        - engine: vllm
          gpus: 1
          replicas: {min: 0, max: 8}
          kv_cache: {memory: 16Gi, disk: 200Gi, path: /kv-cache/chat}  # It wakes with its cache.
        - {engine: llamacpp, source: "Qwen/Qwen3-8B-GGUF:*Q4_K_M.gguf", threads: 16}
    - name: large
      source: Qwen/Qwen3-32B
      pools:
        - {engine: vllm, gpus: 4, accelerator: H100, replicas: {min: 1, max: 2}}
        - {engine: vllm, gpus: 4, accelerator: H100, replicas: {min: 0, max: 2}, role: prefill}
  routers: {min: 2, max: 8}
  limits: {drain_timeout_s: 900}

workers:
  accelerators:
    H100:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  groups:
    cpu-16:
      resources:
        requests: {memory: 24Gi}

hub:
  existingSecret: hugging-face

apiKeys:
  keys:
    # `printf %s "$KEY" | sha256sum`. No key has this placeholder as its digest.
    - sha256: "1111111111111111111111111111111111111111111111111111111111111111"
      tenant: support
      tokens_per_minute: 200000

cache:
  create: true
  size: 500Gi
  storageClassName: shared-files  # One of yours that offers ReadWriteMany.

kvCache:
  create: true
  size: 250Gi
  storageClassName: shared-files

ingress:
  enabled: true
  className: nginx
  host: models.example.com
  tlsSecret: models-tls

monitoring:
  scrape: true
  scrapeRay: true
  alerts: true
  dashboard: true
  labels: {release: kube-prometheus-stack}

# One model on GPUs, with a cache that all pods share.
config:
  models:
    - name: chat
      source: Qwen/Qwen3-8B
      context_length: 16384
      pools:
        - {engine: vllm, gpus: 1, replicas: {min: 1, max: 4}}

cache:
  create: true

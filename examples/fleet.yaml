# A GPU pool that sleeps when idle, a CPU pool that answers meanwhile, and a canary whose long
# prompts are read by a prefill pool.
models:
  - name: chat
    source: Qwen/Qwen3-8B
    context_length: 16384
    pools:
      - engine: vllm
        gpus: 1
        replicas: {min: 0, max: 8}
        # On a cluster, mount the same storage at this path on every node.
        kv_cache: {memory: 16GiB, disk: 200GiB, path: /mnt/kv-cache/chat}
      - engine: llamacpp
        source: "Qwen/Qwen3-8B-GGUF:*Q4_K_M.gguf"
        threads: 16
  - name: chat-next
    source: Qwen/Qwen3-14B
    context_length: 16384
    pools:
      - {engine: vllm, gpus: 1}
      - {engine: vllm, gpus: 1, role: prefill, replicas: {min: 0, max: 2}}
splits:
  default: {chat: 95, chat-next: 5}
routers: {min: 2, max: 8}
keys_file: keys.yaml

# A GPU pool that sleeps when idle, a CPU pool that answers meanwhile, and a canary.
models:
  - name: chat
    source: Qwen/Qwen3-8B
    context_length: 16384
    pools:
      - engine: vllm
        gpus: 1
        replicas: {min: 0, max: 8}
      - engine: llamacpp
        source: "Qwen/Qwen3-8B-GGUF:*Q4_K_M.gguf"
        threads: 16
  - name: chat-next
    source: Qwen/Qwen3-14B
    context_length: 16384
    pools:
      - {engine: vllm, gpus: 1}
splits:
  default: {chat: 95, chat-next: 5}
routers: {min: 2, max: 8}
keys_file: keys.yaml

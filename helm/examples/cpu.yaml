# CPUs alone: a chat model that scales with its load, and an embedding model.
config:
  models:
    - name: chat
      source: HuggingFaceTB/SmolLM2-1.7B-Instruct
      pools:
        - {engine: llamacpp, threads: 8, replicas: {min: 1, max: 4}}
    - name: embed
      source: sentence-transformers/all-MiniLM-L6-v2
      pools:
        - {engine: llamacpp, threads: 2}

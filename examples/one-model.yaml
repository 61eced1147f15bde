# tokenyard serve examples/one-model.yaml
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-360M-Instruct

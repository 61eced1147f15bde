# LiteLLM's proxy in front of Tokenyard. docs/gateways.md says how to start it, and why each
# setting is here.
model_list:
  - model_name: small # The name that the gateway's clients ask for.
    litellm_params:
      model: openai/chat # The protocol, then the model's name in Tokenyard.
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/TOKENYARD_API_KEY

  # The same model, for clients of the gateway's /v1/messages.
  - model_name: small-messages
    litellm_params:
      model: anthropic/chat
      api_base: http://127.0.0.1:8000
      api_key: os.environ/TOKENYARD_API_KEY

router_settings:
  num_retries: 0

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY

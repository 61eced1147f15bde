"""From a request's prompts to token ids."""

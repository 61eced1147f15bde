"""OpenAI's Responses API, and stopping a request of any API by its id."""

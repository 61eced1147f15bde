"""From generated token ids to text, tool calls and logprobs."""

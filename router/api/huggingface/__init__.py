"""Hugging Face's text generation and chat completion tasks, as TGI serves them."""

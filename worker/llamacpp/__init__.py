"""The CPU engine: a continuous-batching loop over llama.cpp."""

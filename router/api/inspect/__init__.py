"""`/v1/inspect`: what the model computed for each token."""

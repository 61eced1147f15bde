"""What routers and replicas agree on: the contract, errors, configuration and model files."""

"""Everything that is tensors. Each engine is imported only by the replica that runs it."""

"""State that routers share, off the token path, and the decisions that rest on it."""

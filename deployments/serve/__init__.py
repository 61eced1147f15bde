"""Tokenyard as Ray Serve applications: one for the routers, and one for each pool."""

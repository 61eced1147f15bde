"""The Ray Serve applications and the command line."""

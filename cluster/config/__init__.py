"""The configuration: its schema, how its file is read, and what a replica is built from."""

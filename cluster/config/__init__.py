"""The configuration: its schema, its engines, and how its file is read."""

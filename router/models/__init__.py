"""The text side of each model, and the names that lead to it."""

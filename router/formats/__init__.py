"""How each model family writes a conversation, and how its output is read back."""

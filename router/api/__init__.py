"""The HTTP surface: one module per wire protocol."""

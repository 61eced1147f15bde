"""Learns a model's dialect from how its chat template writes the assistant's turns."""

from router.formats.derivation.choice import DialectChoice, choose_dialect

__all__ = ["DialectChoice", "choose_dialect"]

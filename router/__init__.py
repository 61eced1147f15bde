"""Everything that is text: wire protocols, templates, tokens, stops and parsing."""

"""The request and the response that every API translates to and from."""

"""What goes with one request through the router: its caller, its usage and its memory."""

"""What a router tells of its work: metrics, a line for each request, and spans."""

"""What passes between a router and a replica."""

"""Where a deployment's own log lines go."""

import logging


def log_with_serve() -> None:
    """Send them where Serve sends its own: to this replica's log file."""
    for package in "cluster", "deployments", "router", "worker":
        logging.getLogger(package).parent = logging.getLogger("ray.serve")

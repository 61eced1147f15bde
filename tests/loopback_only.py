"""Runs a command in a network namespace that has only loopback.

unshare --map-root-user --net python -m tests.loopback_only COMMAND [ARG...]
"""

import fcntl
import os
import socket
import struct
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1

if __name__ == "__main__":
    with socket.socket() as handle:  # A new namespace has its loopback down.
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", UP))
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"HF_HUB_OFFLINE": "1"})

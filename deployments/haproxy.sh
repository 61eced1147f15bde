#!/bin/sh
# Serve takes one program for its HAProxy, and a shebang cannot name the Python in use.
exec "$TOKENYARD_HAPROXY_PYTHON" -IS "${0%.sh}.py" "$TOKENYARD_HAPROXY" "$@"

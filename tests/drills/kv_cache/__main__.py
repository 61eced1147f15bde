"""Measures the KV cache's tiers and transfers through the real server, with SmolLM2-135M.

python -m tests.drills.kv_cache ROW... [--peer NAME=COMMAND]...

A peer is a llama-server, for the row `histories`. Its command gets the model, a port, and the
threads, slots, context and RAM cache that Tokenyard has.
"""

import argparse

from tests.drills.kv_cache import drain, histories, prefill, returning
from tests.models import small_gguf

ROWS = {
    "return": lambda given: returning.run(),
    "histories": lambda given: histories.run(given.peer),
    "drain": lambda given: drain.run(),
    "prefill": lambda given: prefill.run(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m tests.drills.kv_cache",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    given = parser.parse_args()
    small_gguf()
    for row in given.rows:
        print(f"\n{row}", flush=True)
        ROWS[row](given)

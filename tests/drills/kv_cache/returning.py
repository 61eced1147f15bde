"""The first token of a long conversation that returns after eviction, and after a restart."""

import os
import tempfile
from pathlib import Path
from statistics import median

from cluster.control.metric_definitions import KV_FAULTS, KV_LOADED_TOKENS
from tests.drills.kv_cache.report import Counters, print_table
from tests.drills.kv_cache.traffic import config, conversation, send, warm_up
from tests.serving import serving

CONVERSATIONS, TOKENS, OUTPUT_TOKENS = 3, 4000, 8
KV_TOKENS = TOKENS + 352  # Room for one conversation, so each evicts the one before it.


def run():
    conversations = [conversation(n, TOKENS, OUTPUT_TOKENS, turns=4) for n in range(CONVERSATIONS)]
    turns, results = zip(*conversations, strict=True), {}
    with tempfile.TemporaryDirectory() as folder:
        pool = {
            "threads": 2,
            "engine_args": {"kv_tokens": KV_TOKENS},
            "kv_cache": {"memory": "1GiB", "disk": "2GiB", "path": folder},
        }

        def serve(*cases):
            with serving(config(KV_TOKENS, pool)) as server:
                warm_up(server.url)
                counters = Counters(server)
                for case in cases:
                    answers = send(server.url, next(turns))
                    counters.read()
                    loaded = counters.describe(KV_LOADED_TOKENS, "source")
                    results[case] = answers, loaded, counters.describe(KV_FAULTS, "kind")

        serve("computed", "after eviction")
        serve("after a restart")
        if hasattr(os, "posix_fadvise"):
            drop_page_cache(Path(folder))
            serve("the same, no page cache")
    show(results)


def drop_page_cache(folder):
    """So that the files are read from the device, as after a reboot."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def show(results):
    computed = median(answer.first_token_s for answer in results["computed"][0])
    rows = [("", "first token, ms", "range", "sooner", "prompt", "cached", "all loaded", "faults")]
    for case, (answers, loaded, faults) in results.items():
        waits = [answer.first_token_s for answer in answers]
        rows.append(
            (
                case,
                f"{1000 * median(waits):,.0f}",
                f"{1000 * min(waits):,.0f} to {1000 * max(waits):,.0f}",
                f"{computed / median(waits):.1f}",
                f"{median(answer.prompt_tokens for answer in answers):,.0f}",
                f"{median(answer.cached_tokens for answer in answers):,.0f}",
                loaded,
                faults,
            )
        )
    print_table(*rows)
    print(f"Medians of {CONVERSATIONS} conversations.")

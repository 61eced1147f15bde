"""Multi-turn traffic whose histories are five times the KV cache, beside llama-server.

Conversations take turns, so each has left the KV cache when it returns. They share no system
prompt, and all fit the RAM cache: llama-server stores whole sequences, and loses nothing by either.
"""

from contextlib import ExitStack
from statistics import median
from time import perf_counter

from cluster.control.metric_definitions import KV_FAULTS, KV_LOADED_TOKENS
from tests.drills.kv_cache.report import Counters, print_table
from tests.drills.kv_cache.traffic import config, conversation, send, warm_up
from tests.drills.peers import OURS, Freezer, start_peer
from tests.models import small_gguf
from tests.serving import serving

THREADS, AT_ONCE, KV_TOKENS, MEMORY_MIB = 2, 3, 3072, 512
# The longest history fits a third of the cache, so a peer may also give each slot its own.
CONVERSATIONS, OPENING_TOKENS, OUTPUT_TOKENS, TURNS = 18, 770, 16, 4


def run(peers):
    pool = {
        "threads": THREADS,
        "max_sequences": AT_ONCE,
        "engine_args": {"kv_tokens": KV_TOKENS},
        "kv_cache": {"memory": f"{MEMORY_MIB}MiB"},
    }
    flags = f"-t {THREADS} -np {AT_ONCE} -c {KV_TOKENS} --cache-ram {MEMORY_MIB} --host 127.0.0.1"
    freezer, urls = Freezer(THREADS), {}
    with ExitStack() as stack:
        for name, _, command in (peer.partition("=") for peer in peers):
            freezer.servers[name], urls[name] = start_peer(
                stack, f"{command} {flags}", small_gguf()
            )
        server = stack.enter_context(serving(config(KV_TOKENS, pool)))
        freezer.servers[OURS], urls[OURS] = server.process.pid, server.url
        stack.callback(freezer.run_only, OURS)
        counters = Counters(server)
        rounds = measure(urls, freezer)
        freezer.run_only(OURS)
        counters.read()
    show(rounds)
    loaded = counters.describe(KV_LOADED_TOKENS, "source")
    print(f"{OURS}'s loaded tokens: {loaded}. Faults: {counters.describe(KV_FAULTS, 'kind')}.")


def measure(urls, freezer):
    """For each server and turn, the seconds and the answers."""
    conversations = [
        conversation(number, OPENING_TOKENS, OUTPUT_TOKENS, TURNS)
        for number in range(CONVERSATIONS)
    ]
    rounds = {name: [] for name in urls}
    for name, url in urls.items():
        freezer.before_turn(name)
        warm_up(url, AT_ONCE, tokens=128)
    for turn, bodies in enumerate(zip(*conversations, strict=True)):
        # The order flips each turn, so that a machine's drift favours no server.
        for name in urls if turn % 2 else reversed(urls):
            freezer.before_turn(name)
            began = perf_counter()
            answers = send(urls[name], bodies, AT_ONCE)
            rounds[name].append((perf_counter() - began, answers))
    return rounds


def rate(rounds):
    return sum(len(answers) for _, answers in rounds) / sum(seconds for seconds, _ in rounds)


def show(rounds):
    first = next(iter(rounds.values()))
    rows = [
        ("", "requests/s", "ratio", "by turn", "first token, ms", "cached", "with turn 1", "ratio")
    ]
    for name, turns in rounds.items():
        later = [answer for _, answers in turns[1:] for answer in answers]
        tokens = sum(answer.prompt_tokens for answer in later)
        rows.append(
            (
                name,
                f"{rate(turns[1:]):.2f}",
                f"{rate(turns[1:]) / rate(first[1:]):.2f}",
                " ".join(f"{rate([turn]):.2f}" for turn in turns[1:]),
                f"{1000 * median(answer.first_token_s for answer in later):,.0f}",
                f"{sum(answer.cached_tokens for answer in later) / tokens:.1%}",
                f"{rate(turns):.2f}",
                f"{rate(turns) / rate(first):.2f}",
            )
        )
    print_table(*rows)
    histories = tokens / (TURNS - 1)
    print(
        f"Of turns 2 to {TURNS}, whose histories average {histories:,.0f} tokens: "
        f"{histories / KV_TOKENS:.1f} times the KV cache."
    )

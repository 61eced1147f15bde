"""Times single steps of a model with each set of kernels, without a server.

python -m tests.drills.steps MODEL.gguf [--kernels NAME]... [--depth N] [--threads N]
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from llama_cpp import llama_cpp as llama

from worker.llamacpp.kernels.selection import LLAMA_CPP, extensions, select_kernels
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.runner import Runner
from worker.llamacpp.native.shape import Shape, generation_params

SHORT = 64  # The context of the unrelated streams.
# For each: the slots, the new tokens in each, and how many of those yield logits. Slot 0 is empty,
# 1 to 16 are unrelated, and 17 to 32 share one long prefix.
STEPS = {
    "1 stream, empty": ([0], 1, 1),
    "1 stream, deep": ([17], 1, 1),
    "1 stream, deep, a draft of 7": ([17], 8, 8),
    "16 unrelated streams": (range(1, 17), 1, 1),
    "16 streams on one prefix": (range(17, 33), 1, 1),
    "4 streams on one prefix, drafts of 7": (range(17, 21), 8, 8),
    "128 prompt tokens, empty": ([0], 128, 1),
    "128 prompt tokens, deep": ([17], 128, 1),
}


def time_steps(path, given):
    """The median seconds of each."""
    random = np.random.default_rng(0)
    shape = Shape(17, 128, given.threads, cache_type=given.cache_type)
    with closing(LlamaModel(path)) as model:
        params = generation_params(model, shape, given.depth + 18 * SHORT + 256)
        runner = Runner(model, params, params.n_batch)

        def step(slots, size, rows):
            end = 0
            for slot in slots:
                start = llama.llama_memory_seq_pos_max(runner.memory, slot) + 1
                end = runner.fill(end, slot, start, random.integers(200, 20_000, size), rows)
            began = time.perf_counter()
            runner.compute(end)
            return time.perf_counter() - began

        def trial(slots, size, rows):
            seconds = step(slots, size, rows)
            for slot in slots:
                end = llama.llama_memory_seq_pos_max(runner.memory, slot) + 1
                llama.llama_memory_seq_rm(runner.memory, slot, end - size, -1)
            return seconds

        for _ in range(given.depth // 128):
            step([17], 128, 0)
        for slot in range(18, 33):
            llama.llama_memory_seq_cp(runner.memory, 17, slot, 0, -1)
        for _ in range(SHORT // 8):
            step(range(1, 17), 8, 0)
        with closing(runner):
            return {
                name: statistics.median(trial(*case) for _ in range(given.repeats))
                for name, case in STEPS.items()
            }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("--kernels", action="append")
    parser.add_argument("--cache-type", default="f16")
    for name, default in ("--depth", 1024), ("--threads", 2), ("--repeats", 7):
        parser.add_argument(name, type=int, default=default)
    given, ours, columns = parser.parse_args(), list(extensions()), {}
    for name in given.kernels or [LLAMA_CPP, *ours]:
        select_kernels(name)
        columns[name] = time_steps(given.model, given)
    print(f"{'Milliseconds':38}", *(f"{name:>9}" for name in columns))
    for step in STEPS:
        print(f"{step:38}", *(f"{1000 * column[step]:9.1f}" for column in columns.values()))


if __name__ == "__main__":
    main()

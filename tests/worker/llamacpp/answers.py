import random
from dataclasses import replace

from cluster.protocol.engine import GenerateRequest
from tests.worker.llamacpp.tiny import END_OF_MESSAGE


def words(seed, count):
    return tuple(random.Random(seed).choices(range(END_OF_MESSAGE), k=count))


def chosen(logprobs):
    return [each.chosen for each in logprobs]


def request(prompt, max_tokens=8, **fields):
    return GenerateRequest("test", tuple(prompt), max_tokens, **fields)


async def answer(engine, asked):
    """The whole stream as one batch."""
    batches = [batch async for batch in engine.generate(asked)]
    assert [batch.finish is not None for batch in batches] == [False] * (len(batches) - 1) + [True]
    return replace(
        batches[0],
        ids=sum((batch.ids for batch in batches), ()),
        logprobs=sum((batch.logprobs for batch in batches), ()),
        finish=batches[-1].finish,
    )

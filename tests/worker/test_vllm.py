"""The parts of the vLLM replica that need no running engine. test_contract.py has the rest."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLTokenizer

from cluster.contract import Request, Sampling
from cluster.errors import ConfigError, ModelError, RequestError
from cluster.model_files import ModelFiles
from tests.conftest import SMALL_MODEL
from tests.models import small_folder
from worker.vllm.engine import VllmEngine
from worker.vllm.launch import explain_failure
from worker.vllm.masks import Masks, Rules
from worker.vllm.sequence import MAX_LOGIT_BIAS, check_request
from worker.vllm.settings import engine_arguments

SETTINGS = {"context_length": 256, "max_sequences": 2, "trust_remote_code": False}
STOP, EOS = 0, 2
DIGITS = list(range(32, 42))
needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vllm is not installed")


async def refusal(kind, files=None, **engine_args):
    files = files or ModelFiles(SMALL_MODEL, small_folder())
    with pytest.raises(kind) as caught:
        await VllmEngine.start(files, **SETTINGS, gpus=0, engine_args=engine_args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    small_folder()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(("gpus", "size", "backend"), [(0, 1, "uni"), (1, 1, "uni"), (4, 4, "mp")])
def test_gpus_become_tensor_parallelism_without_ray(gpus, size, backend):
    arguments = engine_arguments(Path("m"), **SETTINGS, gpus=gpus, engine_args={"dtype": "half"})
    assert arguments["tensor_parallel_size"] == size
    assert arguments["distributed_executor_backend"] == backend
    assert arguments["dtype"] == "half"
    assert ("enforce_eager" in arguments) == (gpus == 0)


@pytest.mark.parametrize(("gpus", "count", "places"), [(1, 0, None), (1, 3, 3), (0, 3, 4)])
def test_room_for_adapters_is_made_only_if_asked_for(gpus, count, places):
    settings = SETTINGS | {"gpus": gpus, "max_adapters": count}
    arguments = engine_arguments(Path("m"), **settings, engine_args={})
    assert (arguments.get("enable_lora", False), arguments.get("max_loras")) == (count > 0, places)


async def test_an_argument_that_the_config_owns_is_refused():
    assert "context_length" in await refusal(ConfigError, max_model_len=8)
    assert "max_adapters" in await refusal(ConfigError, max_loras=8)


async def test_a_gguf_file_is_refused(tmp_path):
    assert "llamacpp" in await refusal(ModelError, ModelFiles("a.gguf", tmp_path / "a.gguf"))


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vllm is installed")
async def test_a_missing_vllm_names_the_extra():
    assert "tokenyard[cuda]" in await refusal(ConfigError)


@needs_vllm
async def test_a_mistyped_argument_gets_a_suggestion():
    assert "Did you mean enforce_eager?" in await refusal(ConfigError, enforce_eagre=True)


@needs_vllm
async def test_a_bad_value_is_named():
    assert "gpu_memory_utilization" in await refusal(ConfigError, gpu_memory_utilization=7)


@needs_vllm
async def test_too_little_memory_is_reported_from_the_worker_process():
    assert "Too little memory" in await refusal(ModelError, kv_cache_memory_bytes=2**50)


def test_the_first_fatal_exception_is_the_cause():
    log = (
        "An optional kernel is missing.\nImportError: harmless\n"
        "WorkerProc failed to start.\nTraceback (most recent call last):\n"
        '  File "x.py", line 1\n    raise ValueError(text)\nValueError: No such quantization\n'
        "EngineCore failed to start.\nException: WorkerProc initialization failed\n"
    )
    assert str(explain_failure(log, RuntimeError("See above"))).endswith(": No such quantization")
    assert str(explain_failure("", RuntimeError("Killed\nearly"))).endswith(": Killed early")


@pytest.mark.parametrize("bias", [dict.fromkeys(range(MAX_LOGIT_BIAS + 1), 1), {1: float("nan")}])
def test_a_bias_that_would_end_the_engine_is_refused(bias):
    with pytest.raises(RequestError, match="logit_bias"):
        check_request(Request("a", (1,), 1, Sampling(logit_bias=bias)))


@pytest.fixture(scope="module")
def tokenizer():
    return LLTokenizer(str(small_folder() / "tokenizer.json"), eos_token=EOS)


def allowed(masks, tokenizer):
    bitmask = np.full((2, (tokenizer.vocab_size + 31) // 32), -1, np.int32)
    masks.fill_bitmask(bitmask, 1)
    return np.flatnonzero(np.unpackbits(bitmask[1].view(np.uint8), bitorder="little")).tolist()


tokens = st.sampled_from([*DIGITS[:2], STOP, EOS, 1234, -1])


@given(
    generated=st.lists(st.sampled_from(DIGITS[:2]), max_size=4),
    replay=st.booleans(),
    drafts=st.lists(st.lists(tokens, max_size=6), min_size=6, max_size=6),
)
def test_speculative_drafts_leave_no_trace(tokenizer, generated, replay, drafts):
    rules = Rules("start: /[0-9]{2,4}/", generated, replay, end_ids=[STOP], may_stop_early=True)
    masks = Masks(Rules.unpack(rules.pack()), tokenizer)

    def expected(taken):
        if STOP in taken:
            return []
        if len(taken) < len(generated):
            return [generated[len(taken)]]
        return [STOP] * (len(taken) >= 2) + DIGITS * (len(taken) < 4)

    taken = [] if replay else list(generated)
    for draft in drafts:
        good = []
        while len(good) < len(draft) and draft[len(good)] in expected(taken + good):
            good.append(draft[len(good)])
        assert masks.validate_tokens(draft) == good
        assert masks.accept_tokens("a", good)
        assert masks.is_terminated() == (STOP in good)
        masks.rollback(len(good))
        assert allowed(masks, tokenizer) == expected(taken)
        if (token := expected(taken)[-1]) != STOP:
            assert masks.accept_tokens("a", [token])
            taken.append(token)


def test_a_stuck_grammar_fails_and_does_not_finish(tokenizer):
    (seven,) = tokenizer.tokenize_str("7")
    rules = Rules('start: "77"', [], False, end_ids=[seven], may_stop_early=True)
    masks = Masks(rules, tokenizer)
    assert not masks.accept_tokens("a", allowed(masks, tokenizer))

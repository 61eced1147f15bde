"""The acceptance command's own verdicts, on small test files and made-up figures."""

import os
import sys
from dataclasses import replace

import psutil
import pytest

from cluster.config.schema import ModelConfig
from deployments.bench.client import Server, Stream
from deployments.bench.figures import Round, Run, summarize
from deployments.bench.report import as_json
from deployments.bench.workload import WORKLOADS
from router.models.model import Model
from tests.acceptance.dummy_model import write_dummy_model
from tests.acceptance.parts import PARTS, Part
from tests.acceptance.processes import running
from tests.acceptance.report import SPEED_FILES, Check, PartResult, Report
from tests.acceptance.runner import _matching, run_part
from tests.acceptance.sizes import SIZES
from tests.serving import alive, wait_for

PASSED = PartResult("then", 1, [Check("one", "passed")])
FAILED = PartResult("then", 1, [Check("one", "passed"), Check("two", "failed", "a | b")])
MACHINE = {"vllm": "0.36.0"}


@pytest.mark.parametrize(
    ("body", "limit_s", "failure"),
    [
        ("assert os.environ['HF_HUB_OFFLINE'] == '1'", 480, None),
        ("assert 1 == 2", 480, "assert 1 == 2"),
        ("pytest.skip('absent')", 480, "no check ran"),
        ("os._exit(3)", 480, "exited with 3"),
        ("time.sleep(100)", 30, "did not end within 30 s"),
    ],
)
def test_a_part_passes_only_if_its_checks_ran_and_passed(
    tmp_path, monkeypatch, body, limit_s, failure
):
    monkeypatch.setattr("tests.acceptance.runner.ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_it.py").write_text(f"import os, time, pytest\ndef test_vllm(): {body}")
    size = replace(SIZES["small"], limit_s=limit_s)
    result = run_part(Part("it", ("test_*.py",)), size, tmp_path)
    assert result.passed == (failure is None)
    assert (failure or "") in result.checks[-1].detail


def test_every_part_names_files_that_exist():
    files = [path for part in PARTS.values() for glob in part.files for path in _matching(glob)]
    assert [path for path in files if not path.exists()] == []


def test_an_orphan_in_a_session_of_its_own_is_ended(tmp_path):
    code = (
        "from subprocess import Popen; print(Popen(['sleep', '100'], start_new_session=True).pid)"
    )
    with running([sys.executable, "-c", code], tmp_path / "log", dict(os.environ)) as process:
        process.wait()
        orphan = psutil.Process(int((tmp_path / "log").read_text()))
        assert alive(orphan)
    wait_for(lambda: not alive(orphan), timeout=10)


def measured(folder, size, seconds=1.0, first_token=0.020, prompt_tokens=10):
    """A report of every part. The peer's figures are the defaults."""
    for part, given in (
        ("bench-peer", (1.0, 0.020, 10)),
        ("bench", (seconds, first_token, prompt_tokens)),
    ):
        rounds = [Round(given[0], [Stream(100, (given[1], 0.9), given[2])])]
        results = summarize(WORKLOADS["unique"], 1, [(Server(part, "url", "model"), rounds)])
        (folder / SPEED_FILES[part]).write_text(as_json(Run([], results)))
    return Report(size, MACHINE, dict.fromkeys(PARTS, PASSED))


@pytest.mark.parametrize(
    ("figures", "missed"),
    [
        ({"first_token": 0.023}, []),
        ({"seconds": 0.5, "first_token": 0.010}, []),
        ({"seconds": 1.01}, ["Tokens a second, 1 at once"]),
        ({"first_token": 0.0231}, ["Median first token at 1 stream, ms"]),
        ({"prompt_tokens": 9}, ["Tokens in / out, 1 at once"]),
    ],
)
def test_a_missed_aim_fails_on_a_gpu(tmp_path, figures, missed):
    report = measured(tmp_path, "gpu", **figures)
    assert report.failures(tmp_path, ["bench"]) == missed
    assert report.failures(tmp_path, ["contract"]) == []
    assert ("\nPassed.\n" in report.summary(tmp_path)) == (not missed)
    assert measured(tmp_path, "cpu", **figures).failures(tmp_path, PARTS) == []


def test_parts_that_ran_singly_make_one_report_until_the_machine_changes(tmp_path):
    for name, result in ("contract", PASSED), ("serve", FAILED):
        report = Report.open(tmp_path, "gpu", MACHINE)
        report.parts[name] = result
        report.save(tmp_path)
        if result.passed:
            assert "Incomplete. Not run: serve, " in (tmp_path / "report.md").read_text()
    assert Report.open(tmp_path, "gpu", MACHINE).parts == {"contract": PASSED, "serve": FAILED}
    text = (tmp_path / "report.md").read_text()
    assert all(words in text for words in ("FAILED: serve.", "0.36.0", r"| failed | a \| b |"))
    assert Report.open(tmp_path, "gpu", {"vllm": "0.26.0"}).parts == {}
    assert Report.open(tmp_path, "small", MACHINE).parts == {}


def test_the_gpus_dummy_model_is_one_that_the_router_can_load(tmp_path):
    from tokenizers import Tokenizer

    shape = SIZES["gpu"].shape
    folder = write_dummy_model(tmp_path / "dummy", shape)
    assert Model.load(ModelConfig(name="dummy", source=str(folder))).describe_format()["dialect"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == shape.vocab_size
    assert len(tokenizer.encode(" river stone mountain").ids) == 3
    assert tokenizer.decode([100_000]) == " w100000"

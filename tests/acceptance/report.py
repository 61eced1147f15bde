"""One report for all parts, whether they ran together or one at a time."""

from collections import Counter
from dataclasses import astuple, dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from deployments.bench.report import read_run
from tests.acceptance.aims import compare
from tests.acceptance.parts import PARTS
from tests.acceptance.sizes import SIZES

# The parts that measure, each with the file in which it saves its run.
SPEED_FILES = {"bench-peer": "peer.json", "bench": "tokenyard.json"}


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True, slots=True)
class PartResult:
    began: str
    seconds: int
    checks: list[Check]

    @property
    def passed(self):
        return all(check.outcome != "failed" for check in self.checks)

    @property
    def counts(self):
        counts = Counter(check.outcome for check in self.checks)
        return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))


@dataclass(slots=True)
class Report:
    size: str
    machine: dict[str, str]
    parts: dict[str, PartResult] = field(default_factory=dict)
    format: Literal[1] = 1

    @classmethod
    def open(cls, folder, size, machine):
        """Earlier parts stay only if they ran at this size, on this code and such a machine."""
        try:
            earlier = TypeAdapter(cls).validate_json((folder / "report.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return cls(size, machine)
        return earlier if (earlier.size, earlier.machine) == (size, machine) else cls(size, machine)

    def save(self, folder):
        (folder / "report.json").write_bytes(TypeAdapter(Report).dump_json(self, indent=2))
        (folder / "report.md").write_text(self.summary(folder) + self._checks(), encoding="utf-8")

    def failures(self, folder, names):
        """Of these parts: each that failed, and each aim that their figures miss."""
        failed = [name for name in names if name in self.parts and not self.parts[name].passed]
        if SIZES[self.size].aims_apply and SPEED_FILES.keys() & set(names):
            failed += [it.measure for it in self._comparisons(folder) if not it.met]
        return failed

    def summary(self, folder):
        verdict = "Passed."
        if failed := self.failures(folder, PARTS):
            verdict = f"FAILED: {'; '.join(failed)}."
        elif missing := [name for name in PARTS if name not in self.parts]:
            verdict = f"Incomplete. Not run: {', '.join(missing)}."
        parts = [
            (name, "passed" if it.passed else "FAILED", it.counts, it.seconds, it.began)
            for name in PARTS
            if (it := self.parts.get(name))
        ]
        return (
            f"# Acceptance at size {self.size}\n\n{verdict}\n"
            + _table("Machine", ("What", "Value"), self.machine.items())
            + _table("Parts", ("Part", "Result", "Checks", "Seconds", "Began"), parts)
            + self._speed(folder)
        )

    def _comparisons(self, folder):
        if not all(name in self.parts and self.parts[name].passed for name in SPEED_FILES):
            return []
        return compare(*(read_run(folder / file) for file in SPEED_FILES.values()))

    def _speed(self, folder):
        size = SIZES[self.size]
        missed = "MISSED" if size.aims_apply else "no, but the aims are a GPU's"
        rows = [
            (*astuple(it)[:-1], "yes" if it.met else missed) for it in self._comparisons(folder)
        ]
        peer = f"vllm serve --api-server-count {size.api_servers}"
        return _table("Speed", ("Measure", peer, "Tokenyard", "Result", "Aim", "Met"), rows)

    def _checks(self):
        rows = [(name, *astuple(check)) for name, it in self.parts.items() for check in it.checks]
        return _table("Checks", ("Part", "Check", "Result", "Detail"), rows)


def _table(title, headings, rows):
    if not rows:
        return ""
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)

"""Reads the server's counters, and prints a row's table."""

import time
from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families

_REPORT_S = 2.5  # A replica's counters reach `/metrics` with its next report.


class Counters:
    """How far each counter has risen between the last two readings."""

    def __init__(self, server):
        self._url, self._samples = f"{server.url}/metrics", []
        self.read()

    def read(self):
        time.sleep(_REPORT_S)
        text = httpx.get(self._url, timeout=30).raise_for_status().text
        families = text_string_to_metric_families(text)
        self._before = self._samples
        self._samples = [sample for family in families for sample in family.samples]

    def rise(self, metric, label=None):
        """By the label's values."""
        totals = Counter()
        for sign, samples in (1, self._samples), (-1, self._before):
            for sample in samples:
                if sample.name == metric.name:
                    totals[sample.labels.get(label)] += sign * round(sample.value)
        return +totals

    def describe(self, metric, label):
        rises = sorted(self.rise(metric, label).items())
        return ", ".join(f"{name} {count:,}" for name, count in rises) or "none"


def print_table(*rows):
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=True)

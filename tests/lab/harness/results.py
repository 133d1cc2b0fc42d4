"""A pytest plugin that records each test's result, so that a later run can skip what has passed.

Load it with `-p tests.lab.harness.results --results FILE`. It prints one line for each test on
standard error, and appends one line of JSON to the file.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest


class Result(NamedTuple):
    test: str
    outcome: str  # passed, failed or skipped.
    seconds: float


def read(path: Path) -> dict[str, Result]:
    """Return the latest result of each test."""
    # A run that was killed may have left half a line at the end.
    lines = path.read_text().splitlines() if path.exists() else []
    results = [Result(**json.loads(line)) for line in lines if line.endswith("}")]
    return {result.test: result for result in results}


def duration(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, required=True, help="the file of results")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("results")))


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._passed = {test: each for test, each in read(path).items() if each.outcome == "passed"}
        self._reports: list[pytest.TestReport] = []

    # Last, so that -m and -k have already chosen the tests.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if item.nodeid in self._passed:
                item.add_marker(pytest.mark.skip(reason="passed earlier"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """A test has passed only if its setup, its body and its teardown have all passed."""
        reports, self._reports = self._reports, []
        if nodeid in self._passed:
            self._print(self._passed[nodeid]._replace(outcome="passed earlier"))
            return
        outcomes = {report.outcome for report in reports}
        outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
        result = Result(nodeid, outcome, sum(report.duration for report in reports))
        with open(self._path, "a") as file:
            file.write(f"\n{json.dumps(result._asdict())}")
        self._print(result, *(report.longreprtext for report in reports if not report.passed))

    def _print(self, result: Result, *details: str) -> None:
        line = f"{result.outcome:14} {duration(result.seconds):>5}  {self._path.stem:19}"
        # One write, since two runs can share the terminal.
        sys.stderr.write("\n".join([f"{line} {result.test}", *details, ""]))
        sys.stderr.flush()

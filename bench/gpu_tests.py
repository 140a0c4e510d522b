"""gpu-check's pytest plug-in. It keeps the tests that would use the GPU, and notes how each ends.

A note is written at once, since the process may be killed before pytest writes any report.
This file imports only the standard library, as gpu-check does.
"""

import json
import time


def pytest_addoption(parser):
    parser.addoption("--progress", metavar="FILE", help="where to note how each test ends")


def pytest_configure(config):
    if path := config.getoption("progress"):
        config.pluginmanager.register(Progress(path, is_worker=hasattr(config, "workerinput")))


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if {"device", "flashinfer"} & set(item.fixturenames) or item.get_closest_marker("gpu")
    ]


class Progress:
    """Under xdist only the workers collect, and only the controller learns of one that crashed."""

    def __init__(self, path, is_worker):
        self._path, self._is_worker = path, is_worker

    def pytest_collection_finish(self, session):
        self._note(dict.fromkeys((item.nodeid for item in session.items), "collected"))

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if not self._is_worker and (report.when == "call" or not report.passed):
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message[:300] if crash else report.longreprtext[-300:]
            self._note({report.nodeid: report.outcome}, message)

    def _note(self, outcomes, message=""):
        with open(self._path, "ab", buffering=0) as file:  # one write, since workers share it
            file.write(f"{json.dumps([time.monotonic(), outcomes, message])}\n".encode())


def summarise(progress, until):
    """What came after `until` may be the work of the interrupt, and does not count."""
    outcomes, failures = {}, {}
    for line in progress.read_text().split("\n")[:-1]:  # the last is empty, or was cut short
        when, noted, message = json.loads(line)
        for test, outcome in noted.items() if when <= until else ():
            if outcome != "collected" or test not in outcomes:
                outcomes[test] = outcome
            if outcome == "failed":
                failures.setdefault(test, message)
    left = {test.partition("::")[0] for test, outcome in outcomes.items() if outcome == "collected"}
    counts = {name: list(outcomes.values()).count(name) for name in ("passed", "skipped")}
    return counts | {"failures": failures, "left": sorted(left)}

"""A pytest plugin that turns every skip into a failure."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid((yield))


def _forbid(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"REQUIRE_VERBS=1, but: {report.longrepr}"
    return report

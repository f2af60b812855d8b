"""A pytest plugin that appends each test's outcome to a file as it goes, so a crash loses nothing.

It has a folder of its own because transformers' package is named `tests` too.
"""

import json
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True)
    parser.addoption("--leave-out", type=Path, required=True, help="a JSON list of test ids")


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config.getoption("outcomes")))


def pytest_collection_modifyitems(config, items):
    settled = set(json.loads(config.getoption("leave_out").read_text()))
    items[:] = [item for item in items if item.nodeid not in settled]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The device reports some errors late, and they belong to this test, not the next."""
    try:
        return (yield)
    finally:
        if hasattr(torch, "tpu"):
            torch.tpu.synchronize()


class Recorder:
    def __init__(self, path):
        self.path = path
        self.reports = []

    def write(self, test, status, reason=""):
        with self.path.open("a") as file:
            print(json.dumps({"test": test, "status": status, "reason": reason}), file=file)

    def pytest_runtest_logstart(self, nodeid):
        self.reports.clear()
        self.write(nodeid, "failed", "the process ended during the test")

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid):
        # Subtests report one by one, and one that skips does not skip the test.
        whole = [report for report in self.reports if not hasattr(report, "context")]
        if failed := [report for report in self.reports if report.failed]:
            crash = getattr(failed[0].longrepr, "reprcrash", None)
            self.write(nodeid, "failed", crash.message if crash else failed[0].longreprtext)
        elif skipped := [report for report in whole if report.skipped]:
            why = skipped[0].longrepr
            self.write(nodeid, "skipped", why[2] if isinstance(why, tuple) else "expected to fail")
        else:
            self.write(nodeid, "passed")

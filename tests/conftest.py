"""Tests run on XLA's CPU plugin, unless the platform is set, from an empty cache of their own."""

import os
import shutil
import tempfile

import pytest

from tests import has_libtpu, known_failures

os.environ.setdefault("TORCH_PJRT_PLATFORM", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
_cache = None
if "TORCH_PJRT_CACHE_DIR" not in os.environ:
    _cache = os.environ["TORCH_PJRT_CACHE_DIR"] = tempfile.mkdtemp(prefix="torch-pjrt-tests-")


def pytest_collection_modifyitems(items):
    known = known_failures()
    for item in items:
        if reason := known.get(item.nodeid):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def pytest_terminal_summary(terminalreporter):
    if not has_libtpu():
        terminalreporter.write_line(
            "WARNING: libtpu is not installed, so nothing was compiled for a TPU. "
            "The tests that need it fail, and count as known failures.",
            yellow=True,
            bold=True,
        )


def pytest_unconfigure():
    if _cache:
        shutil.rmtree(_cache, ignore_errors=True)

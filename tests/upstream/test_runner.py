"""The runner's count, on a stand-in checkout whose tests end in every way."""

import textwrap

import pytest

from tests.upstream.__main__ import main

CASES = """
    import os, pytest, torch

    DEVICE = os.environ["TRANSFORMERS_TEST_DEVICE"]

    def test_ends_the_process():
        if DEVICE != "cpu":
            os._exit(9)

    def test_leaves_a_late_error():
        global kept
        kept = torch.ones(2, device=DEVICE)[torch.tensor([0 if DEVICE == "cpu" else 5]).to(DEVICE)]

    def test_passes():
        assert torch.ones(2, device=DEVICE).sum().item() == 2

    @pytest.mark.skipif(DEVICE != "cpu", reason="not here")
    def test_skips():
        pass

    @pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")
    def test_accelerator():
        pass

    def test_fails_everywhere():
        raise ValueError
"""


@pytest.mark.slow
def test_crashes_late_errors_and_skips_count_against_the_device(tmp_path, capsys):
    file = tmp_path / "tests/models/toy/test_modeling_toy.py"
    file.parent.mkdir(parents=True)
    file.write_text(textwrap.dedent(CASES))
    assert main([str(tmp_path), "--models", "toy", "--folder", str(tmp_path / "out")]) == 1
    report = capsys.readouterr().out
    assert "1 of the 4 tests that pass on the CPU" in report
    assert "test_ends_the_process: failed: the process ended" in report
    assert "test_leaves_a_late_error: failed: IndexError" in report
    assert "test_skips: skipped" in report
    assert "1 of the 1 that only" in report

"""Collectives and parallel training, in jobs that each run many cases.

Across processes the CPU plugin's collectives go through the host. With a thread for each rank they
are StableHLO ops, as on a TPU.
"""

import pytest

from tests.conformance.job import QUICK_XLA_FLAGS
from tests.distributed import collectives, experts, fusion, options, training
from tests.distributed.launch import run_together, torchrun


def names(*lists):
    return [case.__name__ for cases in lists for case in cases]


SHARED = names(collectives.CASES, training.CASES)
MORE = names(experts.CASES, fusion.ANY_CASES)
OPTIONS = names(options.CASES)
EVERY = SHARED + MORE
EVERY += names(training.COMPILED_CASES, experts.COMPILED_CASES, training.PROCESS_CASES)
AS_STABLEHLO = SHARED + MORE + OPTIONS + names(fusion.CASES)
RANKS = ["-m", "tests.distributed.ranks"]


class Job:
    def __init__(self, folder, ranks, results):
        self.folder, self.ranks = folder, ranks
        self.statuses = {status for status, _ in results}
        self.output = "\n".join(output for _, output in results)

    def assert_passed(self, case):
        passed = [file.read_text().split() for file in self.folder.iterdir()]
        assert sum(case in names for names in passed) == self.ranks, self.output


def run_threads(folder, xla_flags):
    env = {"TORCH_PJRT_DEVICE_COUNT": 4, "TORCH_PJRT_PLATFORM": "cpu", "XLA_FLAGS": xla_flags}
    return Job(folder, 4, run_together([([*RANKS, folder, *AS_STABLEHLO, "--threads"], env)]))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return {"CHECKPOINT": tmp_path_factory.mktemp("checkpoint")}


@pytest.fixture(scope="module")
def two_agents_of_two(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("four")
    return Job(folder, 4, torchrun([*RANKS, folder, *SHARED, "save"], 4, 2, checkpoint))


@pytest.fixture(scope="module")
def one_agent_of_two(tmp_path_factory, checkpoint, two_agents_of_two):
    folder = tmp_path_factory.mktemp("two")
    return Job(folder, 2, torchrun([*RANKS, folder, *EVERY, "resume"], 2, 1, checkpoint))


@pytest.fixture(scope="module")
def four_threads(tmp_path_factory):
    return run_threads(tmp_path_factory.mktemp("threads"), QUICK_XLA_FLAGS)


@pytest.mark.parametrize("case", SHARED)
def test_four_ranks_under_torchrun(case, two_agents_of_two):
    two_agents_of_two.assert_passed(case)


@pytest.mark.parametrize("case", EVERY)
def test_two_ranks_under_torchrun(case, one_agent_of_two):
    one_agent_of_two.assert_passed(case)


@pytest.mark.slow
def test_every_case_on_four_ranks_with_the_shipped_compile_options(tmp_path):
    job = Job(tmp_path, 4, torchrun([*RANKS, tmp_path, *EVERY, *OPTIONS], 4, 2, {"XLA_FLAGS": ""}))
    for case in EVERY + OPTIONS:
        job.assert_passed(case)


def test_a_checkpoint_of_four_ranks_resumes_on_two(two_agents_of_two, one_agent_of_two):
    two_agents_of_two.assert_passed("save")
    one_agent_of_two.assert_passed("resume")
    assert two_agents_of_two.statuses == one_agent_of_two.statuses == {0}


@pytest.mark.parametrize("case", AS_STABLEHLO)
def test_as_stablehlo(case, four_threads):
    four_threads.assert_passed(case)


def test_stablehlo_collectives_share_programs_with_other_work(four_threads):
    assert four_threads.statuses == {0}, four_threads.output
    assert int(four_threads.output.split()[-1]) > 1000


@pytest.mark.slow
def test_every_case_as_stablehlo_with_the_shipped_compile_options(tmp_path):
    job = run_threads(tmp_path, "")
    for case in AS_STABLEHLO:
        job.assert_passed(case)

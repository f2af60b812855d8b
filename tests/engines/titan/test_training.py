"""torchtitan's debug models on four ranks, against the CPU's losses from the same checkpoint."""

import functools
import json
import random
import shutil
import string

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.distributed.launch import torchrun
from tests.support import ROOT

pytestmark = pytest.mark.slow

LLAMA, EXPERTS = ("llama3", "llama3_debugmodel"), ("deepseek_v3", "deepseek_v3_debugmodel")
STEPS = 10
ON_CPU = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}


class Runs:
    def __init__(self, folder):
        self.folder = folder
        words = [a + b for a in string.ascii_lowercase for b in "aeiou"]
        vocabulary = {word: i for i, word in enumerate(["<s>", "</s>", *words])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "<s>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        special = {"bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(special))
        draw, data = random.Random(0), folder / "data"
        data.mkdir()
        texts = [
            " ".join(draw.choices(words, range(130), k=draw.randint(9, 200))) for _ in range(999)
        ]
        (data / "train.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))

    def launch(self, name, model, ranks, options, env):
        arguments = f"""
            tests/engines/titan/rank.py --module {model[0]} --config {model[1]}
            --dump_folder {self.folder / name} --hf_assets_path {self.folder}
            --dataloader.dataset_path {self.folder / "data"} --debug.seed 0
            --training.steps {STEPS} --training.seq_len 256 --training.local_batch_size 2
            --training.mixed_precision_param float32 --training.disable_cuda_graphs
            --comm.train_timeout_seconds 600
            --comm.init_timeout_seconds 600 --checkpoint.enable {options}
        """
        env = {"RECORDS": self.folder / name, "HF_HOME": self.folder, **env}
        env["PYTHONSAFEPATH"] = 1  # The source here would hide the wheel for its torch.
        return torchrun(
            arguments.split(), ranks, env=env, python=ROOT / "build/torchtitan/bin/python"
        )[0]

    @functools.cache  # noqa: B019
    def first_checkpoint(self, model):
        name = f"{model[0]}-seed"
        status, output = self.launch(name, model, 1, "--checkpoint.create_seed_checkpoint", ON_CPU)
        assert status == 0, output
        return self.folder / name

    def train(self, name, model, ranks, options="", env=None, fails=False):
        """Gives each rank's records."""
        if not (self.folder / name).exists():
            shutil.copytree(self.first_checkpoint(model), self.folder / name)
        status, output = self.launch(name, model, ranks, options, env or {})
        assert (status != 0) == fails, output
        files = sorted(self.folder.glob(f"{name}.?"))
        return [list(map(json.loads, file.read_text().splitlines())) for file in files]

    @functools.cache  # noqa: B019
    def losses_on_cpu(self, model, replicas):
        options = "--parallelism.expert_parallel_degree 1"
        return losses(self.train(f"{model[0]}-cpu", model, replicas, options, ON_CPU))


def losses(records):
    """The last rank is in the last stage of a pipeline."""
    return [record["loss"] for record in records[-1]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("titan"))


def assert_settled(records):
    for own in records:
        programs = [record["compiles"] + record["cache_loads"] for record in own]
        assert (len(own), programs[-1], own[-1]["fallbacks"]) == (STEPS, programs[2], 0), programs


@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
def test_llama_with_fsdp_and_another_axis(runs, axis):
    records = runs.train(axis, LLAMA, 4, f"--parallelism.{axis}_parallel_degree 2")
    assert losses(records) == pytest.approx(runs.losses_on_cpu(LLAMA, 2), abs=1e-4)
    assert_settled(records)


def test_experts_with_fsdp(runs):
    records = runs.train("experts", EXPERTS, 4, "--parallelism.expert_parallel_degree 2")
    # torchtitan's experts always multiply in bfloat16.
    assert losses(records) == pytest.approx(runs.losses_on_cpu(EXPERTS, 4), abs=5e-3)
    assert_settled(records)


def test_a_killed_run_resumes_to_the_same_losses(runs):
    options = "--parallelism.tensor_parallel_degree 2 --checkpoint.interval 5"
    runs.train("killed", LLAMA, 4, options, {"KILLED_AT": 8}, fails=True)
    found = losses(runs.train("killed", LLAMA, 4, options))
    before, resumed = found[:-5], found[-5:]
    assert len(before) >= 7 and resumed[:2] == before[5:7]
    assert before[:5] + resumed == pytest.approx(runs.losses_on_cpu(LLAMA, 2), abs=1e-4)

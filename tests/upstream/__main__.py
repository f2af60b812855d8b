"""Prints the share of transformers' tests that pass on the CPU which pass on the device too."""

import argparse
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.upstream import sweep

REPOSITORY = "https://github.com/huggingface/transformers"
MODELS = ("llama", "bert", "t5", "vit")
REQUIRED_SHARE = 0.98
DEVICE = "tpu"


def parse(argv):
    version = metadata.version("transformers")
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument(
        "checkout", nargs="?", type=Path, help="of transformers; by default its tag is cloned"
    )
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="MODEL")
    parser.add_argument("-k", dest="names", default="", help="pytest's filter on names")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(__file__).parents[2] / "build" / f"upstream-{version}",
        help="for the clone, outcomes, logs and compiled programs",
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the device's passes of earlier runs"
    )
    options = parser.parse_args(argv)
    options.folder = options.folder.resolve()
    options.checkout = options.checkout or clone(f"v{version}", options.folder / "transformers")
    options.files = [f"tests/models/{name}/test_modeling_{name}.py" for name in options.models]
    for file in options.files:
        if not (options.checkout / file).exists():
            parser.error(f"{options.checkout} has no {file}")
    return options


def clone(tag, path):
    if not path.exists():
        git = ["git", "clone", "--depth=1", f"--branch={tag}", REPOSITORY, path]
        if subprocess.run(git).returncode:
            sys.exit(f"could not clone {tag} of {REPOSITORY}; give the path of a checkout")
    return path


def having(status, outcomes):
    return {test for test, record in outcomes.items() if record["status"] == status}


def show(title, tests, outcomes):
    if tests:
        print(title)
    for test in sorted(tests):
        record = outcomes.get(test, {"status": "not run", "reason": ""})
        reason = record["reason"].partition("\n")[0][:160]
        print(f"  {test.partition('::')[2]}: {record['status']}: {reason}")


def main(argv=None):
    options = parse(argv)
    folder, arguments = options.folder, [*options.files, "-k", options.names]
    folder.mkdir(parents=True, exist_ok=True)

    cpu = sweep.run(options.checkout, arguments, "cpu", folder, sweep.read(folder / "cpu.jsonl"))
    if not options.resume:
        (folder / f"{DEVICE}.jsonl").unlink(missing_ok=True)
    # What the CPU skips is run, since some tests need an accelerator.
    settled = having("failed", cpu) | having("passed", sweep.read(folder / f"{DEVICE}.jsonl"))
    device = sweep.run(options.checkout, arguments, DEVICE, folder, settled)

    wanted = having("passed", cpu) & set(device)
    passed = wanted & having("passed", device)
    if not wanted:
        sys.exit(f"no test passed on the CPU: see {folder / 'cpu.log'}")
    show("Pass on the CPU only:", wanted - passed, device)
    extra = having("skipped", cpu) & set(device) - having("skipped", device)
    show("Skipped on the CPU, and fail on the device:", extra & having("failed", device), device)
    share = len(passed) / len(wanted)
    print(f"{len(passed)} of the {len(wanted)} tests that pass on the CPU still pass: {share:.1%}")
    extra_passed = extra & having("passed", device)
    print(f"{len(extra_passed)} of the {len(extra)} that only the device runs pass")
    return 0 if share >= REQUIRED_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())

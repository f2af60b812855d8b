"""Starts the user's script, in a Python whose `import torch` switches one of our tools on."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torch_pjrt._base import build, environment, tool_request

SCRIPT_FAILED = 3


def declare_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--supply",
        action="append",
        default=[],
        choices=["flash_attn", "triton"],
        help="give the script our flash_attn, or Triton though it has a fallback; may be repeated",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # One argument, so that all that follows the script is the script's, as it was typed.
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="it comes last"
    )


def declare_run(parser: argparse.ArgumentParser) -> None:
    declare_script(parser)
    parser.set_defaults(act=_replace_process)


def _replace_process(options: argparse.Namespace) -> NoReturn:
    os.execve(sys.executable, command(options), _variables(options, {"tool": "run"}))


def command(options: argparse.Namespace) -> list[str]:
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise RuntimeError("name a script to run, after any options")
    if options.is_module:
        return [sys.executable, "-m", *words]
    if os.path.exists(words[0]):
        return [sys.executable, "--", *words]
    # A program written in Python, such as torchrun.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if program := shutil.which(words[0], path=path):
        with open(program, "rb") as file:
            if b"python" in file.read(512):
                return [sys.executable, program, *words[1:]]
    raise RuntimeError(f"there is no Python script {words[0]!r}")


def _variables(options: argparse.Namespace, request: dict[str, Any]) -> dict[str, str]:
    request = {**request, "supplied": options.supply}
    library = build.file(tool_request.PRELOADED)
    variables = {**os.environ, tool_request.VARIABLE: json.dumps(request)}
    variables["TORCH_PJRT_PLATFORM"] = environment.text("TORCH_PJRT_PLATFORM", "auto")
    variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"
    # By name, because LD_PRELOAD cannot hold a path with a space.
    for name, first in (("LD_LIBRARY_PATH", str(library.parent)), ("LD_PRELOAD", library.name)):
        variables[name] = ":".join(filter(None, [first, os.environ.get(name)]))
    return variables


def observe(
    options: argparse.Namespace,
    request: dict[str, Any],
    run: Callable[[list[str], dict[str, str], Path], int] | None = None,
    /,
    **variables: str,
) -> tuple[int, list[Any]]:
    """Returns the script's exit status, and what each of its processes reported.

    `run` starts it in our place, from its command, its variables and the folder for its reports.
    """
    with tempfile.TemporaryDirectory(prefix="torch-pjrt-") as folder:
        env = {**_variables(options, {**request, "folder": folder}), **variables}
        words = command(options)
        status = run(words, env, Path(folder)) if run else subprocess.call(words, env=env)
        return status, [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]


def output_file(text: str) -> Path:
    """An argument's type, so that a bad path is refused before the long work."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write the file {text!r}")
    return path

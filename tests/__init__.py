import tomllib
from pathlib import Path


def known_failures():
    return tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())

"""Runs pytest, with these arguments, on a stand-in that has hardware's layouts and delays."""

import os
import sys

from tests.hardware import stand_in

variables = stand_in(os.environ.get("STAND_IN", "delay=1"))
os.environ.update({name: str(value) for name, value in variables.items()})
os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]])

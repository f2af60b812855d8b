"""Tells the user's files from installed ones, by the rule of csrc/python/user_line.cc."""

import traceback

_INSTALLED = ("-packages/", "/lib/python3", "/torch_pjrt/", "<frozen", "<eval_with_key>")


def is_users(file: str) -> bool:
    return not any(mark in file for mark in _INSTALLED)


def users_line(frames: list[traceback.FrameSummary] | None = None) -> str:
    """The innermost, of these frames or of the caller's."""
    own = [frame for frame in frames or traceback.extract_stack() if is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown line"

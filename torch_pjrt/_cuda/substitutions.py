"""What has run in place of the code that a script asked for. `check` lists it."""

from torch_pjrt._base.user_code import user_line

# By what was asked for: what took its place, and the line that first asked.
made: dict[str, tuple[str, str]] = {}
# The packages that `--supply` names.
supplied: set[str] = set()


def note(asked: str, given: str) -> None:
    if asked not in made:
        made[asked] = given, user_line()

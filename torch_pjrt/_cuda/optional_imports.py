"""Tells an import that a script can do without from one that it needs."""

import ast
import linecache
import re

_CATCHES = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def has_fallback(file: str, line: int, package: str) -> bool:
    """Whether the script would go on if the import at this line failed."""
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef))
    if any(package in _names(mark) for node in functions for mark in node.decorator_list):
        return False
    return any(
        any(map(_goes_on, node.handlers))
        for node in ast.walk(module)
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or 0)
    )


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _goes_on(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or bool(_names(handler.type) & _CATCHES)
    ends = re.match(
        r"raise\b|assert\b|[\w.]*(exit|quit|skip|fail)\(", ast.unparse(handler.body[-1])
    )
    return catches and not ends

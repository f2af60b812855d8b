"""Reads the user's files for imports, and for lines that name CUDA."""

import ast
import re
import tokenize
from collections.abc import Iterator

from torch_pjrt._cuda.libraries import KNOWN

_ATTRIBUTES = {
    "cuda": 'use torch.tpu, or .to("tpu")',
    "cudnn": "remove it",
    "is_cuda": "use .is_tpu",
}


def scan(files: set[str]) -> tuple[set[str], list[dict[str, str]]]:
    """Returns the top-level imports, and the lines to change to run without `torch-pjrt run`."""
    imported: set[str] = set()
    lines = []
    for file in sorted(files):
        try:
            with tokenize.open(file) as opened:
                text = opened.read()
            nodes = [*ast.walk(ast.parse(text))]
        except (OSError, SyntaxError, ValueError):
            continue
        changes: dict[int, str] = {}
        for node in nodes:
            imported.update(_imports(node))
            if isinstance(node, ast.expr | ast.stmt) and (change := _change(node)):
                last = node.end_lineno if isinstance(node, ast.Attribute) else None
                changes.setdefault(last or node.lineno, change)
        source = text.split("\n")
        lines += [
            {"line": f"{file}:{number}", "code": source[number - 1].strip(), "change": change}
            for number, change in sorted(changes.items())
        ]
    return imported, lines


def _imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]


def _change(node: ast.AST) -> str | None:
    for name in _imports(node):
        if name in KNOWN and KNOWN[name].status == "unsupported":
            return KNOWN[name].note
        if name == "flash_attn":
            return "use scaled_dot_product_attention or varlen_attn"
    if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\bcuda\b", ast.unparse(node)):
        return "use torch.tpu or torch.amp"
    if isinstance(node, ast.Attribute):
        if node.attr == "cuda" and ast.unparse(node.value).endswith("backends"):
            return None  # Its flags set the precision of matmuls here too.
        return _ATTRIBUTES.get(node.attr)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        if re.fullmatch(r"cuda(:\S*)?", node.value):
            return 'use "tpu"'
        if re.fullmatch(r"flash_attention_\d", node.value):
            return 'use "sdpa"'
        if re.fullmatch(r"(\S*:)?nccl", node.value):
            return 'use "tpu_dist", or name no backend'
    return None

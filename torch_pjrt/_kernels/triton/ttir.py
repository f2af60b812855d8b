"""Reads TTIR from MLIR's generic form, in which every op is written alike."""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str  # Such as "f32". For a pointer, what it points at.
    is_pointer: bool


@dataclass(eq=False)
class Variable:
    type: Type
    op: "Op | None" = None  # What gives it, as a result or as an argument of a region.
    is_used: bool = False


@dataclass(eq=False)
class Block:
    arguments: list[Variable] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


Region = list[Block]


@dataclass(eq=False)
class Op:
    name: str
    properties: dict[str, str]
    line: str = ""
    operands: list[Variable] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    callee: "Op | None" = None

    def integer(self, name: str) -> int:
        return int(self.properties[name].split()[0])

    def integers(self, name: str) -> list[int]:
        return [int(n) for n in re.findall(r"-?\d+", self.properties[name].partition(":")[2])]

    def walk(self) -> Iterator["Op"]:
        """This op, those inside it, and those of the functions that they call."""
        yield self
        inner = (op for region in self.regions for block in region for op in block.ops)
        for op in [self.callee] if self.callee else inner:
            yield from op.walk()

    def branches(self) -> list[tuple[Block, list[Variable]]]:
        """For a branch, each block that it may go to, with the arguments."""
        if self.name != "cf.cond_br":
            return [(block, self.operands) for block in self.successors]
        end = 1 + self.integers("operandSegmentSizes")[1]
        return list(zip(self.successors, (self.operands[1:end], self.operands[end:]), strict=True))


class UntranslatableError(NotImplementedError):
    def __init__(self, op: Op, what: str) -> None:
        self.line = op.line
        self.message = (
            f"a Triton kernel cannot use {what} on this device; write it with triton.language's "
            "other functions, or in PyTorch"
        )
        super().__init__(f"{self.line}: {self.message}")


_OP = re.compile(r'(?:(%.*?) = )?"(\d+)"\((.*?)\)(?:\[(.*?)\])?(?: <\{(.*?)\}>)?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?([\w!.]+)")
_NAME = r"%[\w.$#-]+"


def _split(text: str) -> list[str]:
    """At the commas that no brackets enclose."""
    parts, depth = [""], 0
    for piece in re.split(r"(->|[,<>()\[\]{}])", text):
        depth += (piece in ("<", "(", "[", "{")) - (piece in (">", ")", "]", "}"))
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts if part.strip()]


def _type(text: str) -> Type:
    sizes, pointer, element = _TYPE.findall(text)[0]
    return Type(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer))


def _unescape(text: str) -> str:
    """MLIR writes a backslash twice, and any other special byte in hexadecimal."""
    escapes = rb"\\(\\|[0-9A-F]{2})"
    raw = re.sub(
        escapes, lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode()
    )
    return raw.decode(errors="replace")


class _Parser:
    def __init__(self, text: str, library_folder: str) -> None:
        self._library_folder = library_folder
        # Strings may hold any punctuation, so each is replaced by its number.
        pieces = re.split(r'"((?:[^"\\]|\\.)*)"', text)
        self._strings = [_unescape(piece) for piece in pieces[1::2]]
        pieces[1::2] = [f'"{number}"' for number in range(len(self._strings))]
        lines = [line.partition("//")[0].strip() for line in "".join(pieces).splitlines()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        self._lines = (line for line in lines if line and not line.startswith("#"))
        self._uses: list[tuple[Op, list[str], ChainMap[str, Variable]]] = []

    def module(self) -> Op:
        module = self._op(next(self._lines), ChainMap(), {})
        # A block may come before the one that defines its operands.
        for op, names, scope in self._uses:
            op.operands = [scope[name] for name in names]
            for operand in op.operands:
                operand.is_used = True
        return module

    def _op(self, line: str, scope: ChainMap[str, Variable], blocks: dict[str, Block]) -> Op:
        results, name, operands, successors, properties, rest = _OP.findall(line)[0]
        pairs = (entry.partition(" = ") for entry in _split(properties))
        op = Op(self._strings[int(name)], {key: self._text(value) for key, _, value in pairs})
        op.successors = [blocks.setdefault(label, Block()) for label in _split(successors)]
        self._uses.append((op, _split(operands), scope))
        while rest.endswith("{"):
            rest = self._region(op, scope.new_child())
        signature, _, location = rest.rpartition(" -> ")[2].partition(" loc")
        op.line = self._source_line(location)
        op.results = [Variable(_type(each), op) for each in _split(signature.strip("()"))]
        names = []
        for result in _split(results):
            stem, _, count = result.partition(":")
            names += [f"{stem}#{i}" for i in range(int(count))] if count else [stem]
        scope.update(zip(names, op.results, strict=True))
        return op

    def _region(self, owner: Op, scope: ChainMap[str, Variable]) -> str:
        """Returns the line that closes it."""
        region: Region = []
        blocks: dict[str, Block] = {}
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                region.append(blocks.setdefault(re.findall(r"\^\w+", line)[0], Block()))
                for name, text in re.findall(rf"({_NAME}): (\S+)", line):
                    region[-1].arguments.append(Variable(_type(text), owner))
                    scope[name] = region[-1].arguments[-1]
                continue
            region = region or [Block()]
            region[-1].ops.append(self._op(line, scope, blocks))
        owner.regions.append(region)
        return line

    def _text(self, value: str) -> str:
        return re.sub(r'"(\d+)"', lambda match: self._strings[int(match[1])], value)

    def _source_line(self, location: str) -> str:
        """The innermost that is not in Triton's own library."""
        while "#loc" in location:
            location = re.sub(r"#loc\d*", lambda match: self._aliases[match[0]], location)
        places = re.findall(r'"(\d+)":(\d+)', location)
        lines = (f"{self._strings[int(file)]}:{number}" for file, number in places)
        return next((x for x in lines if not x.startswith(self._library_folder)), "an unknown line")


def parse_kernel(text: str, library_folder: str) -> Op:
    """The module's public function."""
    functions = _Parser(text, library_folder).module().regions[0][0].ops
    by_name = {f"@{function.properties['sym_name']}": function for function in functions}
    for op in [op for function in functions for op in function.walk() if op.name == "tt.call"]:
        op.callee = by_name[op.properties["callee"]]
    return next(f for f in functions if f.properties.get("sym_visibility") != "private")

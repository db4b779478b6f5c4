"""Finds a function's loops in its bytecode, and the instructions at which a counter may decide something."""

from __future__ import annotations

import bisect
import dis
import inspect
import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from .slots import variables_of

Kind = Literal[
    "head", "exit", "compare", "truth", "contains", "divide", "power", "round", "subscript", "slice", "callable"
]

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_ROUNDS = ("int", "round", "floor", "ceil", "trunc")
_CALLS = ("CALL",) if sys.version_info >= (3, 12) else ("PRECALL", "CALL_FUNCTION", "CALL_METHOD")
_GIVE_A_BOOL = ("COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL", "UNARY_NOT", "CHECK_EXC_MATCH")
_OPERATORS = {  # as Python 3.10 names them
    "BINARY_MODULO": "%",
    "INPLACE_MODULO": "%",
    "BINARY_FLOOR_DIVIDE": "//",
    "BINARY_TRUE_DIVIDE": "/",
    "BINARY_AND": "&",
    "BINARY_POWER": "**",
    "BINARY_SUBSCR": "[]",
}


@dataclass(frozen=True)
class Watch:
    kind: Kind
    top: int = 0  # the slot above its operands
    symbol: str = ""
    is_tested: bool = False  # a remainder that its own line goes on to compare
    only_raises: bool = False  # a comparison that guards an error


@dataclass(frozen=True)
class LoopCode:
    head: int
    body: frozenset[int]
    line: int
    iterator_slot: int | None  # None for `while`


@dataclass
class Plan:
    watches: dict[int, list[Watch]] = field(default_factory=dict)  # by offset
    loops: dict[int, LoopCode] = field(default_factory=dict)  # by the offset of the head
    offsets: list[int] = field(default_factory=list)

    def loops_around(self, offset: int) -> list[LoopCode]:
        """Outermost first. The offset may lie inside an instruction, as that of a caller does."""
        start = self.offsets[bisect.bisect_right(self.offsets, offset) - 1] if self.offsets else None
        return sorted((loop for loop in self.loops.values() if start in loop.body), key=lambda loop: -len(loop.body))


class _Graph:
    """An instruction is known by the offset of its first EXTENDED_ARG, which is where tracing reports it."""

    def __init__(self, code: CodeType) -> None:
        self.instructions: dict[int, dis.Instruction] = {}
        start = None
        for each in dis.get_instructions(code):
            start = each.offset if start is None else start
            if each.opname != "EXTENDED_ARG":
                self.instructions[start], start = each, None
        offsets = list(self.instructions)
        self.following = dict(itertools.pairwise(offsets))
        self.lines: dict[int, int] = {}
        for start, end, line in code.co_lines():
            self.lines |= dict.fromkeys(range(start, end, 2), line or 0)
        self.rounding_lines = self._lines_that_load(_ROUNDS)
        self.curve_lines = self._lines_that_load((*_ROUNDS, "exp"))  # far from its top, a bell rounds to 0
        self.depths: dict[int, int] = {}  # of the stack, before each instruction that can be reached
        self.sources: defaultdict[int, list[int]] = defaultdict(list)
        self.targets: defaultdict[int, list[int]] = defaultdict(list)
        self._handlers = getattr(dis.Bytecode(code), "exception_entries", ())
        resumes_with_a_value = code.co_flags & inspect.CO_GENERATOR and sys.version_info < (3, 13)
        self._walk(1 if resumes_with_a_value else 0)

    def _lines_that_load(self, names: tuple[str, ...]) -> set[int]:
        loads = (at for at, each in self.instructions.items() if each.opname in _LOADS and each.argval in names)
        return {self.lines[at] for at in loads}

    def _walk(self, first_depth: int) -> None:
        waiting = [(0, first_depth)]
        while waiting:
            offset, depth = waiting.pop()
            if offset not in self.depths:
                self.depths[offset] = depth
                for target, depth_there in self._successors(offset, depth):
                    self.sources[target].append(offset)
                    self.targets[offset].append(target)
                    waiting.append((target, depth_there))

    def _successors(self, offset: int, depth: int) -> list[tuple[int, int]]:
        each, found = self.instructions[offset], []
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            found.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if each.opname not in _ENDS + _GOES and offset in self.following:
            found.append((self.following[offset], depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
        for handler in self._handlers:
            if handler.start <= each.offset < handler.end:
                found.append((handler.target, handler.depth + 1 + handler.lasti))
        return found

    def body_of(self, head: int) -> frozenset[int]:
        """Empty unless a jump back to it closes a loop, which nothing enters but through its head."""
        body = {head}
        for source in self.sources[head]:
            inside, waiting = {head}, [source] if source >= head else []
            while waiting:
                if (offset := waiting.pop()) not in inside:
                    inside.add(offset)
                    waiting += self.sources[offset]
            if 0 not in inside - {head}:
                body |= inside
        return frozenset(body if len(body) > 1 else ())

    def after(self, offset: int, count: int) -> list[int]:
        found = []
        while len(found) < count and offset in self.following:
            found.append(offset := self.following[offset])
        return found

    def guards_an_error(self, offset: int) -> bool:
        """Whether one side of the branch after this comparison goes straight to a `raise`."""
        jump = next((each for each in self.after(offset, 2) if "JUMP" in self.instructions[each].opname), None)
        return jump is not None and any(map(self._raises, self.targets[jump][:2]))

    def _raises(self, offset: int) -> bool:
        for each in [offset, *self.after(offset, 40)]:
            name = self.instructions[each].opname
            if name in _ENDS or "JUMP" in name or name.startswith("STORE_"):
                return name == "RAISE_VARARGS"
        return False


def plan_of(code: CodeType, called_names: frozenset[str]) -> Plan:
    """A function of one of these names is watched when it has been loaded, to be called."""
    plan = Plan()
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return plan
    graph, first = _Graph(code), len(variables_of(code))
    if not all(0 <= depth <= code.co_stacksize for depth in graph.depths.values()):
        return plan
    plan.offsets = list(graph.instructions)
    if not code.co_flags & inspect.CO_GENERATOR:
        _add_loops(plan, graph, first)
    previous = ""
    for offset, each in graph.instructions.items():
        if offset in graph.depths:
            if watch := _watch_of(graph, offset, first + graph.depths[offset], previous):
                plan.watches.setdefault(offset, []).append(watch)
            if each.opname in _LOADS and each.argval in called_names:
                loaded = graph.following[offset]
                plan.watches.setdefault(loaded, []).append(Watch("callable", first + graph.depths[loaded], each.argval))
        previous = each.opname
    return plan


def _add_loops(plan: Plan, graph: _Graph, first: int) -> None:
    for head in sorted(graph.depths):
        if any(source >= head for source in graph.sources[head]) and (body := graph.body_of(head)):
            slot = first + graph.depths[head] - 1 if graph.instructions[head].opname == "FOR_ITER" else None
            plan.loops[head] = LoopCode(head, body, graph.lines[head], slot)
    for loop in plan.loops.values():
        for target in {target for offset in loop.body for target in graph.targets[offset]} - loop.body:
            for offset in [target, *graph.after(target, 2)]:  # a `for` that ends jumps over one or two
                plan.watches[offset] = [Watch("exit")]
    for head in plan.loops:
        plan.watches[head] = [Watch("exit"), Watch("head")]


def _tests_truth(name: str) -> bool:
    return name in ("TO_BOOL", "UNARY_NOT") or ("JUMP" in name and ("TRUE" in name or "FALSE" in name))


def _watch_of(graph: _Graph, offset: int, top: int, previous: str) -> Watch | None:
    each = graph.instructions[offset]
    symbol = each.argrepr.removesuffix("=") if each.opname == "BINARY_OP" else _OPERATORS.get(each.opname)
    if each.opname == "COMPARE_OP":
        return Watch("compare", top, each.argval, only_raises=graph.guards_an_error(offset))
    if _tests_truth(each.opname) and previous not in _GIVE_A_BOOL:
        return Watch("truth", top, "==")
    if each.opname == "CONTAINS_OP":
        return Watch("contains", top)
    if symbol == "[]":
        return Watch("subscript", top)
    if each.opname in _CALLS and each.arg == 1 and graph.lines[offset] in graph.curve_lines:
        return Watch("round", top)
    if symbol == "**":
        return Watch("power", top)
    if each.opname == "BINARY_SLICE":
        return Watch("slice", top)
    if symbol in ("%", "//", "&") or (symbol == "/" and graph.lines[offset] in graph.rounding_lines):
        names = [graph.instructions[later].opname for later in graph.after(offset, 6)]
        names = names[: next((index for index, name in enumerate(names) if name.startswith("STORE_")), None)]
        return Watch("divide", top, symbol, is_tested=any(name == "COMPARE_OP" or _tests_truth(name) for name in names))
    return None

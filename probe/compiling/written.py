"""Reads from a Triton kernel's source which of its pointers it may write through. In doubt, it writes."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator

_LOADS = ("load", "gather")  # these give data, and no longer the pointer
_WRITES = ("store", "scatter", "atomic_")
_NO_POINTER = ("dtype", "type", "shape")
_READ_ONLY = {
    *_LOADS,
    *("make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "assume"),
    *("to", "cast", "where", "broadcast_to", "expand_dims", "reshape", "static_assert"),
}


def _called_name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _names_in(node: ast.AST) -> Iterator[str]:
    """The variables that a pointer in this expression may come from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Call) and _called_name(node) in _LOADS:
        return
    elif not (isinstance(node, ast.Attribute) and node.attr in _NO_POINTER):
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)


def _written_by(call: ast.Call) -> list[ast.AST]:
    name = _called_name(call)
    if name in _READ_ONLY:
        return []
    if name.startswith(_WRITES) and isinstance(call.func, ast.Attribute) and call.args:
        return [call.func.value, call.args[0]]  # descriptor.store(offsets, x), or tl.store(pointer, x)
    return [call]


def _sources(tree: ast.AST) -> dict[str, set[str]]:
    """For each variable, those that it is ever computed from."""
    sources: dict[str, set[str]] = defaultdict(set)
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                pass
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
            ):
                targets = [target]
            case _:
                continue
        for name in (name for target in targets for name in _names_in(target)):
            sources[name].update(_names_in(value))
    return sources


@functools.cache
def written_names(source: str) -> frozenset[str]:
    """The variables, parameters among them, that reach a store, an atomic, or a function that we do not know."""
    tree = ast.parse(source)
    sources = _sources(tree)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    pending = [name for call in calls for target in _written_by(call) for name in _names_in(target)]
    written = set()
    while pending:
        if (name := pending.pop()) not in written:
            written.add(name)
            pending += sources[name]
    return frozenset(written)

"""`scheduling` alone writes a sequence. mypy can't say so, and so this reads the source."""

import ast
import dataclasses

from engine_worker.scheduling.sequence import Sequence
from loadtest.harness.processes import ROOT

FIELDS = {field.name for field in dataclasses.fields(Sequence)}
# Engines never see a sequence, and have objects of their own with fields of the same names.
READERS = ("backends", "membership", "updates")
LIST_CHANGES = {"append", "extend", "insert", "pop", "remove", "clear", "sort"}


def changed_attribute(node):
    """The `x.field` that a node assigns to, deletes or changes in place, if any."""
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return node
        case ast.Subscript(value=ast.Attribute() as attribute, ctx=ast.Store() | ast.Del()):
            return attribute
        case ast.Attribute(value=ast.Attribute() as attribute, attr=name) if name in LIST_CHANGES:
            return attribute
    return None


def writes_in(path):
    changed = filter(None, map(changed_attribute, ast.walk(ast.parse(path.read_text()))))
    return {ast.unparse(node) for node in changed if node.attr in FIELDS}


def test_only_the_scheduler_changes_a_sequence():
    assert "sequence.tokens" in writes_in(ROOT / "engine_worker/scheduling/queue.py")
    paths = [path for name in READERS for path in (ROOT / "engine_worker" / name).rglob("*.py")]
    writes = set().union(*map(writes_in, paths))
    # These two belong to a stream from vLLM and to the queue's totals.
    others = {"stream.cached_tokens", "self.queue.totals.cached_tokens"}
    assert {write for write in writes if write.count(".") > 1 or "self." not in write} == others

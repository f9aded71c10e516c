"""The JSON for a value in Python's syntax. Nothing that a model wrote is run."""

import ast
import json
import operator
import warnings
from collections.abc import Callable
from typing import Any

_JSON_NAMES = {"true": True, "false": False, "null": None, "none": None}
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
# Sources are read on the event loop. These keep that quick, and 9 ** 9 ** 9 from stalling it.
_LONGEST_SOURCE = 256 << 10
_LARGEST_NUMBER = 2**128
_LARGEST_EXPONENT = 128

_SOURCE_NAME = "<a model's call>"
# Python warns about some spellings, such as `1if`, which would let a caller fill the log.
warnings.filterwarnings("ignore", module=_SOURCE_NAME)


def python_as_json(source: str) -> str | None:
    """None if it is no literal or sum of literals, or if JSON has no such value."""
    if len(source) > _LONGEST_SOURCE:
        return None
    try:
        value = _value(ast.parse(source, _SOURCE_NAME, mode="eval").body)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    # Python's parser raises the last two for a source that is nested too deeply.
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None
    return text.encode(errors="backslashreplace").decode()  # a surrogate stays an escape


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name.lower() in _JSON_NAMES:
            return _JSON_NAMES[name.lower()]
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Set(items):
            return list(dict.fromkeys(map(_value, items)))  # in the order written
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Call(ast.Name("set" | "list" | "tuple"), [], []):
            return []
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return {each.arg: _value(each.value) for each in keywords}
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return +_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC and not _lacks_quotes(node):
            return _computed(_value(left), sign, _value(right))
    raise ValueError("not a literal")


def _lacks_quotes(node: ast.BinOp) -> bool:
    """A model that writes 2024-10-15, 10/15/2024, 2024-10 or 555-1234 means no arithmetic."""
    has_no_space = node.right.col_offset - 1 == node.left.end_col_offset
    match node:
        case ast.BinOp(ast.Constant(int()), ast.Sub(), ast.Constant(int())):
            return has_no_space
        case ast.BinOp(ast.BinOp(op=ast.Div()), ast.Div()):
            return has_no_space
    return False


def _computed(left: Any, sign: ast.operator, right: Any) -> Any:
    compute = _ARITHMETIC[type(sign)]
    if isinstance(sign, ast.Add):
        return compute(left, right)
    most = _LARGEST_EXPONENT if isinstance(sign, ast.Pow) else _LARGEST_NUMBER
    result = compute(_at_most(_LARGEST_NUMBER, left), _at_most(most, right))
    return _at_most(_LARGEST_NUMBER, result)  # or ten characters could become thousands of digits


def _at_most(most: int, number: Any) -> Any:
    if abs(number) > most:  # it raises unless that is a number
        raise OverflowError
    return number

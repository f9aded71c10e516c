"""The Jinja dialect that chat templates are written in: the one that transformers provides."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.text.interruption import stop_if_asked

_DICT_ATTRIBUTES = frozenset(dir({}))
_SEARCHES = frozenset(
    {"split", "rsplit", "partition", "rpartition", "replace", "startswith", "endswith"}
)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` only after an AttributeError, which is most of a render's time.
        if type(obj) is not dict or attribute in _DICT_ATTRIBUTES:
            return super().getattr(obj, attribute)
        return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)


class _GenerationTag(Extension):
    """`{% generation %}` shows trainers which text is the assistant's. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


@pass_context  # or Jinja would call it once, while compiling
def _stop_if_asked(context: Context, value: None) -> None:
    stop_if_asked()


def _make_interruptible(tree: nodes.Template) -> None:
    """A template repeats only by loops and macros, so each of their rounds begins with a check."""
    repeated: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For)]
    repeated += tree.find_all(nodes.Macro)
    for node in repeated:
        check = nodes.Filter(nodes.Const(None), "stop_if_asked", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))


def _search_terms(tree: nodes.Template) -> set[int]:
    """The identities of the nodes that a template looks for in a string, and so doesn't print."""
    terms = set()
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            terms.add(id(comparison.expr))
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES and call.args:
            terms.add(id(call.args[0]))
    return terms


def compile_template(source: str, rewrite: Callable[[str], str]) -> Template:
    """Compile a template, after passing each text that it may print through `rewrite`."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=_tojson, stop_if_asked=_stop_if_asked)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    for data in tree.find_all(nodes.TemplateData):
        data.data = rewrite(data.data)
    # Callers' strings are not rewritten, so a rewritten search term would never be found in one.
    search_terms = _search_terms(tree)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str) and id(constant) not in search_terms:
            constant.value = rewrite(constant.value)
    _make_interruptible(tree)
    return environment.from_string(tree)

"""Each stage of turning a caller's text into a request stops when its budget goes."""

import pytest

from gateway.text.arguments import argument_types
from gateway.text.codec import Codec
from gateway.text.grammar import GrammarWriter
from gateway.text.interruption import Budget, Interrupted
from gateway.text.sandbox import compile_template
from gateway.text.tool_schema import Tool
from tests.support.published_templates import files_of

ENDLESS_TEMPLATES = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "macros": "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(60) }}",
}


@pytest.mark.parametrize("name", ENDLESS_TEMPLATES)
def test_a_template_that_prints_nothing_stops_when_its_time_is_spent(name):
    template = compile_template(ENDLESS_TEMPLATES[name], str)
    with pytest.raises(Interrupted), Budget(0.01):
        template.render()


def test_tokenising_and_grammars_stop_when_the_budget_is_withdrawn():
    codec = Codec(files_of("qwen3"))
    stages = [
        lambda: codec.encode("text", add_special_tokens=False, limit=None),
        lambda: GrammarWriter({}, 1000).json({"type": "object"}),
        lambda: argument_types(Tool("f", {"properties": {"a": {"type": "string"}}}, strict=False)),
    ]
    for stage in stages:
        budget = Budget(60)
        with budget:
            assert stage()
            budget.withdrawn = True
            with pytest.raises(Interrupted):
                stage()
        assert stage()

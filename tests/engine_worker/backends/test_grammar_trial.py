"""A grammar that would hold a compiling thread for minutes is refused."""

import json

import pytest

from engine_worker.backends import grammar_trial


def test_a_grammar_that_compiles_for_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(grammar_trial, "_CPU_SECONDS", 1)
    with pytest.raises(ValueError, match="more than 1 s to compile"):
        grammar_trial.check_survivable(f"start: /{'a?' * 100_000}/", is_wanted=lambda: True)


def test_a_short_schema_of_costly_patterns_gets_a_deadline_too(monkeypatch):
    monkeypatch.setattr(grammar_trial, "_CPU_SECONDS", 1)
    patterns = {f"^(a|b)*a(a|b){{22}}c{number}$": True for number in range(390)}
    lark = f"start: %json {json.dumps({'type': 'object', 'patternProperties': patterns})}"
    with pytest.raises(ValueError, match="more than 1 s to compile"):
        grammar_trial.check_survivable(lark, is_wanted=lambda: True)

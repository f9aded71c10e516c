"""A grammar that would hold a compiling thread for minutes is refused."""

import pytest

from engine_worker.backends import grammar_trial


def test_a_grammar_that_compiles_for_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(grammar_trial, "_CPU_SECONDS", 1)
    with pytest.raises(ValueError, match="more than 1 s to compile"):
        grammar_trial.check_survivable(f"start: /{'a?' * 100_000}/")

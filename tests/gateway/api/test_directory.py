"""Which of several fleets a name belongs to, and the flags that give each its names."""

import argparse

import pytest

from gateway.api.validation.directory import Directory, FleetNames
from gateway.cli.calls import ClientSettings
from gateway.settings import GatewaySettings
from gateway.text.codec import AdapterNames
from tidegate.runtime.errors import ApiError
from tidegate.runtime.settings import add_flags, as_environment, read_settings

FLEETS = {
    "a": FleetNames("llama:8b", ("chat", "gpt-*"), AdapterNames({"sql"}, {"gpt-old"})),
    "b": FleetNames("gpt-oss", ("*-mini",), AdapterNames({"gpt-tuned"}, set())),
    "e": FleetNames("embedder", generates=False),
}


def refusal(fleets, *arguments):
    with pytest.raises(ApiError) as raised:
        Directory(fleets).fleet_of(*arguments)
    return raised.value


@pytest.mark.parametrize(
    ("fleet", "names"),
    [
        ("a", ["llama:8b", "chat", "sql", "llama:8b:sql", "chat:sql", "gpt-5", "gpt-5:sql"]),
        ("b", ["gpt-oss", "gpt-tuned", "gpt-oss:gpt-tuned", "o4-mini"]),
    ],
)
def test_an_exact_name_in_one_fleet_beats_a_pattern_in_another(fleet, names):
    assert {Directory(FLEETS).fleet_of(name) for name in names} == {fleet}


def test_no_pattern_stands_in_for_another_fleets_unloaded_adapter():
    fleets = FLEETS | {"a": FLEETS["a"]._replace(aliases=()), "c": FleetNames("c", ("*",))}
    assert Directory(fleets).fleet_of("gpt-old") == "a"


@pytest.mark.parametrize("name", ["llama:8b", "chat", "sql", "gpt-5"])
def test_a_name_that_two_fleets_claim_is_an_error_that_names_both(name):
    error = refusal(FLEETS | {"c": FleetNames("c", ("llama:8b", "chat", "sql", "g*"))}, name)
    assert (error.status, error.code) == (400, "ambiguous_model")
    assert "'a' and 'c'" in error.message


def test_a_name_is_unknown_for_good_only_once_every_fleet_has_told_its_own():
    assert refusal(FLEETS, "other").status == 404
    starting = FLEETS | {"c": FleetNames(None), "d": FleetNames("d", ("*",))}
    assert refusal(starting, "other").status == 503
    assert Directory(starting).fleet_of("gpt-5") == "a"


def test_a_dialects_names_are_the_generating_models_if_there_is_only_one():
    asked = ("claude-haiku", ("claude-*",))
    assert Directory({"a": FLEETS["a"], "e": FLEETS["e"]}).fleet_of(*asked) == "a"
    assert refusal(FLEETS, *asked).status == 404


def test_a_glance_finds_the_model_at_either_end_of_a_body_and_not_in_its_text():
    text = b'"prompt": "\\"model\\": \\"sql\\"%b"' % (b" " * (1 << 20))
    bodies = [b'{"model" : "gpt-oss", %b}' % text, b'{%b, "model":"gpt-\\u006fss"}' % text]
    assert [Directory(FLEETS).guess(body) for body in bodies] == ["b", "b"]
    for body in (b"{%b}" % text, b'{"model": "\\x"}', b'{"model": "other"}'):
        assert Directory(FLEETS).guess(body) is None


def read_flags(*words):
    parser = argparse.ArgumentParser()
    add_flags(parser, GatewaySettings)
    return read_settings(GatewaySettings, parser, parser.parse_args(words))


def test_each_fleet_gets_its_own_flags_whatever_their_order_or_form(monkeypatch):
    own = ["a:served-model-name=x", "a:served-model-name=y:z", "b:tool-call-parser=hermes"]
    flags = [f"--per-fleet={each}" for each in own]
    settings = read_flags("--fleet=b", "--fleet=a", "--max-moves=1", *flags)
    assert read_flags("--fleet=a, b,a", "--max-moves=1", *flags) == settings
    assert settings.by_fleet == {
        "a": GatewaySettings(fleet="a", max_moves=1, served_model_name=("x", "y:z")),
        "b": GatewaySettings(fleet="b", max_moves=1, tool_call_parser="hermes"),
    }
    for name, value in as_environment(settings).items():
        monkeypatch.setenv(name, value)
    assert read_flags() == settings


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--served-model-name=x", "--per-fleet a:served-model-name=VALUE"),
        ("--reasoning-parser=qwen3", "is about one model"),
        ("--per-fleet=c:max-moves=1", "'c' is none of a, b"),
        ("--per-fleet=a:port=1", "port can't differ by fleet"),
        ("--per-fleet=a:tool-call-parser=x", "expected one of auto"),
        ("--per-fleet=a", "expected FLEET:FLAG=VALUE"),
        ("--fleet=c/d", "a fleet's name has"),
    ],
)
def test_a_flag_that_cant_be_right_for_several_fleets_is_refused(flag, cause, capsys):
    with pytest.raises(SystemExit):
        read_flags("--fleet=a", "--fleet=b", flag)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_command_takes_a_gateways_list_of_fleets_for_no_choice(monkeypatch):
    parser = argparse.ArgumentParser()
    for value, fleet in [("chat,coder", None), ('["chat", "coder"]', None), ("chat", "chat")]:
        monkeypatch.setenv("TIDEGATE_FLEET", value)
        assert read_settings(ClientSettings, parser, parser.parse_args([])).fleet == fleet

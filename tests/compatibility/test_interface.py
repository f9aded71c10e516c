"""Whatever the release offers, this code offers too. The lists are read off the release itself."""

import contextlib
import functools
import re
import socket

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.fleet import Fleet
from tests.compatibility.release import CHECKOUT
from tests.helm.chart import CHART, IMAGE, Helm, merged
from tests.support.calls import generate

COMMANDS = [
    "tidegate serve",
    "tidegate gateway",
    "tidegate status",
    "tidegate pause",
    "tidegate resume",
    "tidegate drain worker-1",
    "tidegate update",
    "tidegate rollout",
    "tidegate rollback",
    "tidegate history",
    "tidegate-worker",
]

# The release's schema had these: three bodies without a field, and a field without an effect.
ACCEPTED_BUT_NOT_LISTED = (
    "components.schemas.Body",
    "paths./cancel_prepare_weights.post.requestBody",
    "paths./end_weight_update.post.requestBody",
    "paths./roll_back_weights.post.requestBody",
    "components.schemas.SglangSampling.properties.spaces_between_special_tokens",
)

# Limits that now let more through: each flag with the release's default, and with ours.
RAISED_LIMITS = {("--max-body-size", str(32 << 20)): ("--max-body-size", str(64 << 20))}

# Runs commands as its pyproject.toml declares them, each printing the variables that it asks for.
# Each runs in a fork, so that they share the imports.
RUN_COMMANDS = """
import json, os, pkgutil, sys, tempfile, tomllib

project, *commands = sys.argv[1:]
scripts = tomllib.load(open(project + "/pyproject.toml", "rb"))["project"]["scripts"]
programs = {name: pkgutil.resolve_name(path) for name, path in scripts.items()}
read = type(os.environ).__getitem__

def print_and_read(environment, name):
    print("reads", name, file=sys.stderr, flush=True)
    return read(environment, name)

def run(command):
    output = tempfile.TemporaryFile("w+")
    if os.fork() == 0:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        type(os.environ).__getitem__ = print_and_read
        sys.argv = command.split()
        sys.exit(programs[sys.argv[0]]())
    status = os.waitstatus_to_exitcode(os.wait()[1])
    output.seek(0)
    return status, output.read()

print(json.dumps({command: run(command) for command in commands}))
"""

DESCRIBE_TRAINER = """
import inspect, json, pickle
import tidegate as module

def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]

described = {}
for name in ("TrainerClient", "FleetError"):
    for member, function in inspect.getmembers(getattr(module, name), inspect.isfunction):
        if member.startswith("__") or not member.startswith("_"):
            described[f"{name}.{member}"] = parameters(function)
described.pop("FleetError.__reduce__", None)  # what counts is that an error survives pickling
error = module.FleetError("why", 409, "code")
errors = [error, pickle.loads(pickle.dumps(error))]
print(json.dumps([described, [[str(each), each.status, each.code] for each in errors]]))
"""


def paths_in(value, prefix=""):
    """Every nested key, such as `workers.staged.total`. A list's items share its path."""
    if isinstance(value, list):
        return {path for item in value for path in paths_in(item, prefix)}
    if isinstance(value, dict):
        below = (paths_in(item, f"{prefix}{key}.") for key, item in value.items())
        return {f"{prefix}{key}" for key in value}.union(*below)
    return set()


def assert_nothing_is_gone(versions, offered):
    released = offered(versions["old"])
    assert released
    assert released - offered(versions["new"]) == set()


@pytest.fixture(scope="module")
def fleets(tmp_path_factory, tiny, versions):
    """One of each version, by that version."""
    with contextlib.ExitStack() as stack:
        fleets = {}
        for version in versions.values():
            fleet = fleets[version] = Fleet(tmp_path_factory.mktemp("fleet"), tiny)
            stack.callback(fleet.close)
            fleet.start(
                environment=version.environment, gateway={"environment": version.environment}
            )
        yield fleets


def test_every_route_and_request_field_remains(versions, fleets):
    def documented(version):
        paths = paths_in(fleets[version].gateway.get("/openapi.json").json())
        # No client breaks because `input` may now be left out beside `previous_response_id`.
        paths.discard("components.schemas.ResponsesRequest.required")
        return {path for path in paths if not path.startswith(ACCEPTED_BUT_NOT_LISTED)}

    assert_nothing_is_gone(versions, documented)


def test_what_the_schema_no_longer_lists_is_still_accepted(fleet):
    gateway = fleet.start().gateway
    sampling = {"max_new_tokens": 1, "spaces_between_special_tokens": False}
    gateway.call("/generate", {"text": "a", "sampling_params": sampling})
    gateway.call("/cancel_prepare_weights", {})
    for path in ("/roll_back_weights", "/end_weight_update"):
        assert gateway.post(path, {}).status_code == 409  # not 400: there is nothing to act on


def test_every_field_of_every_reply_remains(versions, fleets, checkpoints):
    scored = {
        "max_tokens": 2,
        "prompt_logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
    }
    chat = {
        "messages": [{"role": "user", "content": "a"}],
        "logprobs": True,
        "temperature": 0,
        **scored,
    }
    posts = {
        "/v1/chat/completions": chat,
        "/v1/completions": {"prompt": "ab", "logprobs": 0, "temperature": 0, **scored},
        "/inference/v1/generate": generate(logprobs=1),
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/abort_requests": {},
        "/pause": None,
        "/resume": None,
        "/reset_prefix_cache": None,
        "/cancel_weight_update": None,
        "/start_weight_update": None,
        "/update_weights": {"update_info": {"path": str(checkpoints["v1"])}},
        "/finish_weight_update": {},
        "/update_weights_from_disk": {"model_path": str(checkpoints["v2"])},
        "/update_weight_version": {"new_version": "label"},
    }

    released_routes = fleets[versions["old"]].gateway.get("/openapi.json").json()["paths"]

    def reply_fields(version):
        gateway, worker = fleets[version].gateway, fleets[version].workers[0]
        replies = {path: gateway.call(path, body) for path, body in posts.items()}
        for path, methods in released_routes.items():
            if "get" in methods:
                reply = gateway.get(path.format(id="tiny")).raise_for_status()
                is_json = reply.headers["content-type"] == "application/json"
                replies[path] = reply.json() if is_json else None
        for path in ("/live", "/health", "/ready", "/stats", "/model", "/tokenizer"):
            replies[f"worker {path}"] = worker.get(path).raise_for_status().json()
        return paths_in(replies)

    assert_nothing_is_gone(versions, reply_fields)


def test_every_metric_remains_with_its_type_and_labels(versions, fleets):
    def series(version):
        families = text_string_to_metric_families(fleets[version].gateway.get("/metrics").text)
        return {
            (sample.name, family.type, label, None if label in ("engine", "version") else value)
            for family in families
            for sample in family.samples
            for label, value in sample.labels.items() or [(None, None)]
        }

    assert_nothing_is_gone(versions, series)


@functools.cache
def help_texts(version):
    commands = [f"{command} --help" for command in COMMANDS]
    return version.evaluate(RUN_COMMANDS, version.source, *commands, COLUMNS="500")


@functools.cache
def failed_runs(version):
    """Each command reads its settings, then fails at once on a port or for want of --redis."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        given = {
            "TIDEGATE_PORT": str(port),
            "TIDEGATE_URL": f"127.0.0.1:{port}",
            "TIDEGATE_MODEL": "m",
        }
        return version.evaluate(RUN_COMMANDS, version.source, *COMMANDS, **given)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_remains_with_its_choices_and_default(versions, command):
    def flags(version):
        _, output = help_texts(version)[f"{command} --help"]
        found = set()
        for entry in re.split(r"\n(?=  --)", output)[1:]:
            flag, argument = entry.split()[:2]
            found.add(flag)
            found.update((flag, choice) for choice in argument.split("|") if "|" in argument)
            found.update((flag, default) for default in re.findall(r"\(default: (\S+)\)", entry))
        return {RAISED_LIMITS.get(each, each) for each in found}

    assert_nothing_is_gone(versions, flags)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_variable_is_still_read(versions, command):
    def variables(version):
        status, output = failed_runs(version)[command]
        assert status == 2, output
        return set(re.findall(r"^reads (TIDEGATE_\w+)", output, re.MULTILINE))

    assert_nothing_is_gone(versions, variables)


def test_all_of_the_trainer_module_remains(release):
    old_methods, *old_rest = release.evaluate(DESCRIBE_TRAINER)
    new_methods, *new_rest = CHECKOUT.evaluate(DESCRIBE_TRAINER)
    assert "TrainerClient.push" in old_methods
    assert new_rest == old_rest
    for name, released in old_methods.items():
        assert new_methods[name][: len(released)] == released
        assert all(default for _, _, default in new_methods[name][len(released) :])


def written_out(node, schema):
    """Without $ref and allOf, so that it doesn't matter where in the schema a rule stands."""
    if isinstance(node, list):
        return [written_out(each, schema) for each in node]
    if not isinstance(node, dict):
        return node
    parts = list(node.get("allOf", ()))
    if "$ref" in node:
        parts.append(functools.reduce(dict.get, node["$ref"].split("/")[1:], schema))
    own = {
        key: written_out(value, schema)
        for key, value in node.items()
        if key not in ("$ref", "allOf", "definitions")
    }
    return [own, *written_out(parts, schema)]


@pytest.mark.parametrize("name", ["values.yaml", "values.schema.json"])
def test_every_helm_value_remains(versions, name):
    def values(version):
        loaded = yaml.safe_load((version.source / "helm/tidegate" / name).read_text())
        return paths_in(written_out(loaded, loaded))

    assert_nothing_is_gone(versions, values)


@pytest.mark.parametrize("path", ["helm/tidegate/values-cpu.yaml", "tests/helm/every_option.yaml"])
def test_the_releases_values_give_the_same_objects(versions, tmp_path, path):
    values = yaml.safe_load((versions["old"].source / path).read_text())
    values = merged(IMAGE, values)

    def objects(version):
        chart = version.source / CHART.relative_to(CHECKOUT.source)
        rendered = Helm(tmp_path).run("template", "tidegate", chart, values=values).stdout
        return {
            (each["kind"], each["metadata"]["name"])
            for each in yaml.safe_load_all(rendered)
            if each
        }

    assert_nothing_is_gone(versions, objects)

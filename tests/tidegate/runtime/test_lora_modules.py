import argparse
import asyncio
import os
from unittest import mock

import pytest

from engine_worker.backends.stepped.loading import load_stepped_backend
from engine_worker.backends.vllm.attaching import attach
from engine_worker.engines.interface import StartupError
from tidegate.runtime.settings import LoraModule, add_flags, as_environment, read_settings
from tidegate.runtime.worker_settings import WorkerSettings

AS_JSON = '{"name": "b", "path": "org/b", "base_model_name": "base"}'


def read(*words):
    parser = argparse.ArgumentParser()
    add_flags(parser, WorkerSettings)
    return read_settings(WorkerSettings, parser, parser.parse_args(words))


@pytest.mark.parametrize(
    "words",
    [
        ["--lora-modules", "a=/runs/lr=1e-4", AS_JSON],
        ["--lora-modules=a=/runs/lr=1e-4", "--lora-modules", "b=org/b"],
        [f'--lora-modules=["a=/runs/lr=1e-4", {AS_JSON}]'],
    ],
)
def test_each_of_vllms_forms_reaches_a_supervisors_child(words):
    settings = read(*words)
    assert settings.lora_modules == (LoraModule("a", "/runs/lr=1e-4"), LoraModule("b", "org/b"))
    with mock.patch.dict(os.environ, as_environment(settings)):
        assert read().lora_modules == settings.lora_modules


@pytest.mark.parametrize("words", [["a"], ["=a"], ["a="], ["{"], ['{"name": "a"}'], ["a=b", "a=c"]])
def test_another_form_ends_the_command(words, capsys):
    with pytest.raises(SystemExit):
        read("--lora-modules", *words)
    assert "error: --lora-modules: " in capsys.readouterr().err


def test_flags_that_would_do_nothing_are_refused():
    with pytest.raises(StartupError, match="--lora-modules needs --enable-lora"):
        asyncio.run(load_stepped_backend("model", read("--lora-modules", "a=b")))
    with pytest.raises(StartupError, match="--enable-lora and --lora-modules need --engine torch"):
        asyncio.run(attach("model", read("--engine=vllm", "--enable-lora"), cleanup=None))

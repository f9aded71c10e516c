"""TRL's own trainers, with the plug-in, against two workers."""

import contextlib
import json
import sys

import psutil

from loadtest.harness.processes import Process
from loadtest.harness.waiting import wait_for
from tests.trainers.trl_program import STEPS

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def training(kind, fleet):
    url = fleet.gateway.url.replace("//", "//trl:secret@")
    command = [sys.executable, "-m", "tests.trainers.trl_program", kind, url, fleet.model]
    trainer = Process([*command, fleet.folder / "output"], fleet.folder / "trainer.log", OFFLINE)
    try:
        yield trainer
        assert trainer.popen.wait(150) == 0, trainer.output()
    finally:
        with contextlib.suppress(psutil.Error):  # the asynchronous one has children
            for child in psutil.Process(trainer.pid).children():
                child.kill()
        trainer.kill()


def steps_of(trainer):
    whole_lines = trainer.output().split("\n")[:-1]
    prefix = "metrics "
    logged = [json.loads(line[len(prefix) :]) for line in whole_lines if line.startswith(prefix)]
    return [metrics for metrics in logged if "loss" in metrics]


def assert_on_policy(step):
    assert step["sampling/sampling_logp_difference/max"] < 1e-4
    assert step["sampling/importance_sampling_ratio/min"] > 1 - 1e-3
    assert step["sampling/importance_sampling_ratio/max"] < 1 + 1e-3


def test_grpo_learns_on_policy_under_top_p_and_outlives_a_worker(two_workers):
    with training("grpo", two_workers) as trainer:
        wait_for(lambda: steps_of(trainer), 120, trainer.output)
        two_workers.workers[0].kill()
    steps = steps_of(trainer)
    assert len(steps) == STEPS and steps[-1]["reward"] > steps[0]["reward"] + 0.15
    for step in steps:
        assert_on_policy(step)


def test_the_asynchronous_trainer_learns_and_its_first_step_is_on_policy(two_workers):
    with training("async", two_workers) as trainer:
        pass
    steps = steps_of(trainer)
    assert len(steps) == STEPS and steps[-1]["reward"] > steps[0]["reward"] + 0.15
    assert_on_policy(steps[0])

"""Running Helm on the chart, and reading what it renders."""

import base64
import json
import os
import re
import subprocess

import yaml

from loadtest.harness.processes import ROOT
from tests.helm.programs import program

CHART = ROOT / "helm/tidegate"
IMAGE = {"image": {"repository": "tidegate"}}
CPU = yaml.safe_load((CHART / "values-cpu.yaml").read_text())
OPENSHIFT = yaml.safe_load((CHART / "values-openshift.yaml").read_text())
EXTERNAL_REDIS = {"externalRedis": {"url": "redis://cache:6379/2"}}
MONITORED = {
    "monitoring": {name: {"enabled": True} for name in ("serviceMonitor", "alerts", "dashboard")},
    "worker": {"autoscaling": {"enabled": True, "prometheusAddress": "http://prometheus:9090"}},
}
EVERY_OPTION = yaml.safe_load((ROOT / "tests/helm/every_option.yaml").read_text())
VARIANTS = {
    "default": {},
    "cpu": CPU,
    "external-redis": EXTERNAL_REDIS,
    "every-option": EVERY_OPTION,
    "prefill": {"prefill": {"replicas": 1}},
    "openshift": OPENSHIFT,
    "vllm": {"worker": {"engine": "vllm"}},
}
_CANCELLED_WATCH = re.compile(r" reflector\.go:\d+\] .*context canceled")


def merged(*layers):
    result = {}
    for layer in layers:
        for name, value in layer.items():
            result[name] = merged(result.get(name, {}), value) if isinstance(value, dict) else value
    return result


def warnings_in(stderr):
    """All that Helm has complained of, but for a watch that it cancelled itself.

    It stops watching a hook once that has ended, and logs this if an event was on its way.
    """
    return [line for line in stderr.splitlines() if not _CANCELLED_WATCH.search(line)]


class Helm:
    """Never sees the user's own clusters, plugins or settings."""

    def __init__(self, folder, kubeconfig=None):
        self._path = program("helm")
        self._environment = {"HOME": str(folder), "KUBECONFIG": str(kubeconfig or os.devnull)}

    def attempt(self, *arguments, values=None):
        command = [self._path, *map(str, arguments), *([] if values is None else ["--values", "-"])]
        return subprocess.run(
            command, input=json.dumps(values), env=self._environment, capture_output=True, text=True
        )

    def run(self, *arguments, values=None):
        done = self.attempt(*arguments, values=values)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def render(self, *layers, release="tidegate", namespace="fleets"):
        done = self.run(
            "template", release, CHART, "--namespace", namespace, values=merged(IMAGE, *layers)
        )
        return Manifests(filter(None, yaml.safe_load_all(done.stdout)))


class Manifests(list):
    def of_kind(self, *kinds):
        return [manifest for manifest in self if manifest["kind"] in kinds]

    def one(self, kind, name):
        (manifest,) = (
            manifest for manifest in self.of_kind(kind) if manifest["metadata"]["name"] == name
        )
        return manifest

    def pods(self):
        """Each pod's metadata and spec, by the name of its workload less the release's."""
        return {
            workload["metadata"]["name"].removeprefix("tidegate-"): workload["spec"].get(
                "template", workload
            )
            for workload in self.of_kind("Deployment", "StatefulSet", "Job", "Pod")
        }

    def container(self, pod):
        return self.pods()[pod]["spec"]["containers"][0]

    def flag(self, pod, name):
        flags = dict(argument.partition("=")[::2] for argument in self.container(pod)["args"])
        return flags.get(f"--{name}")

    def secret(self, name, key):
        return base64.b64decode(self.one("Secret", name)["data"][key]).decode()


def selects(selector, manifest):
    return selector.items() <= manifest["metadata"]["labels"].items()

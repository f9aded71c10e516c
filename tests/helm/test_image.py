"""The Dockerfile's agreement with the package and the chart. No image is built."""

import argparse
import json
import re
import tomllib

import pytest
import yaml

from gateway.callers import Keys
from gateway.settings import GatewaySettings
from loadtest.harness.processes import ROOT
from tests.helm.chart import CHART
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import add_flags, read_settings

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_gets_every_file_of_the_wheel():
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {*packages, PYPROJECT["project"]["readme"], "pyproject.toml", "constraints.txt"}
    copied = {
        name
        for names in re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.M)
        for name in names.split()
    }
    admitted = set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M))
    assert needed == copied == admitted


def test_every_install_is_pinned():
    assert DOCKERFILE.count("pip install") == DOCKERFILE.count("pip install -c constraints.txt") > 0


def test_the_chart_runs_as_the_images_user():
    context = yaml.safe_load((CHART / "values.yaml").read_text())["podSecurityContext"]
    assert re.findall(r"^USER (.+)$", DOCKERFILE, re.M) == [
        "{runAsUser}:{runAsGroup}".format(**context)
    ]


def test_the_images_command_names_the_variable_that_the_docs_give_it():
    (command,) = re.findall(r"^CMD (.+)$", DOCKERFILE, re.M)
    parser = argparse.ArgumentParser()
    add_flags(parser, GatewaySettings)
    settings = read_settings(GatewaySettings, parser, parser.parse_args(json.loads(command)[2:]))
    with pytest.raises(Fatal, match="TIDEGATE_API_KEY"):
        Keys(settings)
    assert "docker run -e TIDEGATE_API_KEY" in (ROOT / "docs/kubernetes.md").read_text()


def test_the_default_tag_is_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PYPROJECT["project"]["version"]
    tags = re.findall(r"REGISTRY/tidegate:(\S+)", (ROOT / "docs/kubernetes.md").read_text())
    assert set(tags) == {chart["appVersion"]}

"""The Dockerfile's agreement with the package and the chart. No image is built."""

import re
import tomllib

import yaml

from loadtest.harness.processes import ROOT
from tests.helm.chart import CHART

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


def test_the_default_tag_is_the_packages_version():
    assert (
        yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
        == PYPROJECT["project"]["version"]
    )

"""The chart's list of flags, from the settings. `python -m tests.helm.flags` writes it again."""

import copy
import dataclasses

import yaml

from gateway.settings import MAY_DIFFER_BY_FLEET, GatewaySettings
from tests.helm.chart import CHART
from tidegate.runtime.settings import switch
from tidegate.runtime.worker_settings import WorkerSettings

FILE = CHART / "files/flags.yaml"
_HEADING = """\
# What each flag takes: a value, nothing (a switch), or one of a list.
# Under `model` are the gateway's flags that may differ by model.
# Written by `python -m tests.helm.flags`.
"""


def _takes(field):
    if field.metadata["parse"] is switch:
        return "switch"
    return list(field.metadata["choices"]) or "value"


def _flags(settings_class):
    public = [field for field in dataclasses.fields(settings_class) if field.metadata["help"]]
    return {field.name.replace("_", "-"): _takes(field) for field in public}


def flags_file():
    flags = {"gateway": _flags(GatewaySettings), "worker": _flags(WorkerSettings)}
    flags["model"] = {
        flag: copy.copy(takes)  # or YAML would write an alias
        for flag, takes in flags["gateway"].items()
        if flag.replace("-", "_") in MAY_DIFFER_BY_FLEET
    }
    return _HEADING + yaml.safe_dump(flags, default_flow_style=None, width=120)


if __name__ == "__main__":
    FILE.write_text(flags_file())

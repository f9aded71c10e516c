"""The `tidegate` command line."""

import argparse
import os
from importlib.metadata import version
from typing import Any

from gateway.cli import client
from gateway.cli.serve import ServeSettings, serve, supervise_gateway
from gateway.process import run_gateway
from gateway.settings import GatewaySettings
from tidegate.runtime.lifetime import Fatal, fail, run_process
from tidegate.runtime.logs import configure_logs
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.worker_settings import WorkerSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMANDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "serve": ("run Redis, workers and a gateway", (ServeSettings, GatewaySettings, WorkerSettings)),
    "gateway": ("run one gateway", (GatewaySettings,)),
    "status": ("show the fleet", (client.StatusSettings,)),
    "pause": ("pause the fleet", (client.PauseSettings,)),
    "resume": ("resume the fleet", (client.ClientSettings,)),
    "update": ("update the fleet's weights from a checkpoint", (client.UpdateSettings,)),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tidegate", description="Serve a model, or control a fleet that does."
    )
    parser.add_argument("--version", action="version", version=version("tidegate"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, (text, classes) in _COMMANDS.items():
        description = f"{text[0].upper()}{text[1:]}. Each flag is also a variable, TIDEGATE_<FLAG>."
        commands[name] = subparsers.add_parser(
            name, help=text, description=description, allow_abbrev=False
        )
        add_flags(commands[name], *classes)
    model = os.environ.get(variable("model")) or DEFAULT_MODEL
    commands["serve"].add_argument(
        "model",
        nargs="?",
        default=model,
        metavar="MODEL",
        help="a hub id or a folder (default: %(default)s)",
    )
    commands["update"].add_argument(
        "path", nargs="?", metavar="PATH", help="a hub id, or a folder that the workers can read"
    )
    flags = parser.parse_args()
    settings: list[Any] = [
        read_settings(cls, commands[flags.command], flags) for cls in _COMMANDS[flags.command][1]
    ]
    try:
        match flags.command:
            case "serve":
                serve(flags.model, *settings)
            case "gateway":
                _gateway(*settings)
            case "update":
                client.update(flags.path, *settings)
            case name:
                getattr(client, name)(*settings)
    except Fatal as error:
        fail("tidegate", error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _gateway(settings: GatewaySettings) -> None:
    configure_logs("gateway", settings.log_level, settings.log_format)
    if settings.processes > 1:
        supervise_gateway(settings)
    else:
        run_process("tidegate", lambda: run_gateway(settings))


if __name__ == "__main__":
    main()

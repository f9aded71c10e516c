"""The `tidegate` command line."""

import argparse
import os
from importlib.metadata import version
from typing import TypeVar

from gateway.cli import client, rollouts
from gateway.cli.calls import ClientSettings
from gateway.cli.gateways import run_gateways
from gateway.cli.serve import ServeSettings, serve
from gateway.settings import GatewaySettings
from tidegate.runtime.lifetime import Fatal, fail
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.worker_settings import WorkerSettings

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each command's summary, and the settings that give it its flags.
_COMMANDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "serve": ("run Redis, workers and a gateway", (ServeSettings, GatewaySettings, WorkerSettings)),
    "gateway": ("run one gateway", (GatewaySettings,)),
    "status": ("show the fleet", (client.StatusSettings,)),
    "pause": ("pause the fleet", (client.PauseSettings,)),
    "resume": ("resume the fleet", (ClientSettings,)),
    "drain": ("take one worker out of routing", (client.DrainSettings,)),
    "update": ("update the fleet's weights from a checkpoint", (client.UpdateSettings,)),
    "rollout": ("prepare new weights under traffic, then commit", (rollouts.RolloutSettings,)),
    "rollback": ("return to the previous weights in the same way", (ClientSettings,)),
    "save": ("write the live weights to a folder, as their source", (ClientSettings,)),
    "history": ("list the last updates", (rollouts.HistorySettings,)),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tidegate", description="Serve a model, or control a fleet that does."
    )
    parser.add_argument("--version", action="version", version=version("tidegate"))
    command_parsers = _add_commands(parser)
    flags = parser.parse_args()
    try:
        _run_command(command_parsers[flags.command], flags)
    except Fatal as error:
        fail("tidegate", error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _add_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, (summary, settings_classes) in _COMMANDS.items():
        sentence = summary[0].upper() + summary[1:]
        commands[name] = subparsers.add_parser(
            name,
            help=summary,
            description=f"{sentence}. Each flag is also a variable, TIDEGATE_<FLAG>.",
            allow_abbrev=False,
            usage="%(prog)s [FLAGS] [MODEL]" if name == "serve" else None,
        )
        add_flags(commands[name], *settings_classes)
    commands["serve"].add_argument(
        "model",
        nargs="?",
        default=os.environ.get(variable("model")) or DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub id or a folder (default: %(default)s)",
    )
    commands["drain"].add_argument("worker", metavar="WORKER", help="its id, as `status` shows it")
    source = "a hub id, or a folder that the workers can read"
    commands["update"].add_argument("path", nargs="?", metavar="PATH", help=source)
    commands["rollout"].add_argument("source", nargs="?", metavar="SOURCE", help=source)
    commands["save"].add_argument(
        "folder", metavar="FOLDER", help="a new or empty one that the workers can write to"
    )
    return commands


def _run_command(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    def read(settings_class: type[T]) -> T:
        return read_settings(settings_class, parser, flags)

    match flags.command:
        case "serve":
            serve(flags.model, read(ServeSettings), read(GatewaySettings), read(WorkerSettings))
        case "gateway":
            run_gateways(read(GatewaySettings))
        case "status":
            client.status(read(client.StatusSettings))
        case "pause":
            client.pause(read(client.PauseSettings))
        case "resume":
            client.resume(read(ClientSettings))
        case "drain":
            client.drain(flags.worker, read(client.DrainSettings))
        case "update":
            client.update(flags.path, read(client.UpdateSettings))
        case "rollout":
            rollouts.rollout(flags.source, read(rollouts.RolloutSettings))
        case "rollback":
            rollouts.rollback(read(ClientSettings))
        case "save":
            rollouts.save(flags.folder, read(ClientSettings))
        case "history":
            rollouts.history(read(rollouts.HistorySettings))


if __name__ == "__main__":
    main()

"""The `tidegate` command line."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version

from gateway.cli import adapters, client
from gateway.cli.calls import ClientSettings
from gateway.cli.gateways import run_gateways
from gateway.cli.serve import ServeSettings, serve
from gateway.settings import GatewaySettings
from tidegate.runtime.lifetime import Fatal, fail
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.worker_settings import WorkerSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each command's function, its summary, and the settings that give it its flags. The function takes
# the command's arguments, if it has any, and then those settings.
_COMMANDS: dict[str, tuple[Callable[..., None], str, list[type]]] = {
    "serve": (
        serve,
        "run Redis, workers and a gateway",
        [ServeSettings, GatewaySettings, WorkerSettings],
    ),
    "gateway": (run_gateways, "run one gateway", [GatewaySettings]),
    "status": (client.status, "show the fleet", [client.StatusSettings]),
    "pause": (client.pause, "pause the fleet", [client.PauseSettings]),
    "resume": (client.resume, "resume the fleet", [ClientSettings]),
    "drain": (client.drain, "take one worker out of routing", [client.DrainSettings]),
    "update": (
        client.update,
        "update the fleet's weights from a checkpoint",
        [client.UpdateSettings],
    ),
    "rollout": (
        client.rollout,
        "prepare new weights under traffic, then commit",
        [client.RolloutSettings],
    ),
    "rollback": (
        client.rollback,
        "return to the previous weights in the same way",
        [ClientSettings],
    ),
    "save": (client.save, "write the live weights to a folder, as their source", [ClientSettings]),
    "load": (adapters.load, "load a LoRA adapter, or replace one", [adapters.LoadSettings]),
    "unload": (adapters.unload, "unload a LoRA adapter", [adapters.UnloadSettings]),
    "history": (client.history, "list the last updates", [client.HistorySettings]),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tidegate", description="Serve a model, or control a fleet that does."
    )
    parser.add_argument("--version", action="version", version=version("tidegate"))
    command_parsers = _add_commands(parser)
    flags = parser.parse_args()
    run, _, settings_classes = _COMMANDS[flags.command]
    command_parser = command_parsers[flags.command]
    arguments = [getattr(flags, each) for each in ("adapter", "argument") if each in flags]
    try:
        run(*arguments, *(read_settings(each, command_parser, flags) for each in settings_classes))
    except Fatal as error:
        fail("tidegate", error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _add_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, (_, summary, settings_classes) in _COMMANDS.items():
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
        "argument",
        nargs="?",
        default=os.environ.get(variable("model")) or DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub id or a folder (default: %(default)s)",
    )
    commands["drain"].add_argument(
        "argument", metavar="WORKER", help="its id, as `status` shows it"
    )
    source = "a hub id, or a folder that the workers can read"
    commands["update"].add_argument("argument", nargs="?", metavar="PATH", help=source)
    commands["rollout"].add_argument("argument", nargs="?", metavar="SOURCE", help=source)
    commands["save"].add_argument(
        "argument", metavar="FOLDER", help="a new or empty one that the workers can write to"
    )
    for name in ("load", "unload"):
        commands[name].add_argument("adapter", metavar="NAME", help="what requests give as `model`")
    commands["load"].add_argument("argument", metavar="SOURCE", help=source)
    return commands


if __name__ == "__main__":
    main()

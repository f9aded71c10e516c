"""The `tidegate` command line."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from gateway.cli import adapters, client, route
from gateway.cli.calls import ClientSettings
from gateway.cli.gateways import run_gateways
from gateway.cli.models import Model, ServeSettings, read_models, split_at_for
from gateway.cli.serve import serve
from gateway.settings import GatewaySettings
from tidegate.runtime.lifetime import Fatal, fail
from tidegate.runtime.settings import add_flags, read_settings, variable
from tidegate.runtime.worker_settings import WorkerSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVE_USAGE = "%(prog)s [MODEL ...] [FLAGS] [--for MODEL FLAGS ...]"

# Each command's function, its summary, and the settings that give it its flags. The function takes
# the command's arguments, if it has any, and then those settings.
_COMMANDS: dict[str, tuple[Callable[..., None], str, list[type]]] = {
    "serve": (
        serve,
        "run Redis, a gateway, and workers for each model",
        [ServeSettings, GatewaySettings, WorkerSettings],
    ),
    "gateway": (run_gateways, "run one gateway", [GatewaySettings]),
    "status": (client.status, "show every fleet, or one", [client.StatusSettings]),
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
    "route": (route.route, "split a name's requests among models", [route.RouteSettings]),
    "history": (client.history, "list the last updates", [client.HistorySettings]),
}


def main() -> None:
    try:
        if sys.argv[1:2] == ["serve"]:
            serve(*read_serve(sys.argv[2:]))
            return
        parser, command_parsers = _parsers()
        flags = parser.parse_args()
        run, _, settings_classes = _COMMANDS[flags.command]
        command_parser = command_parsers[flags.command]
        arguments = [getattr(flags, each) for each in ("adapter", "argument") if each in flags]
        run(*arguments, *(read_settings(each, command_parser, flags) for each in settings_classes))
    except Fatal as error:
        fail("tidegate", error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def read_serve(words: list[str]) -> tuple[list[Model], Model]:
    """The arguments of `serve`, from the words that follow it."""
    parser = _parsers()[1]["serve"]
    for_all, *sections = split_at_for(words)
    flags, unread = parser.parse_known_args(for_all)
    if unread and not unread[0].startswith("-"):
        # `A --workers 2 B` could mean the flag for A, for B or for both.
        raise Fatal(
            f"{unread[0]!r} stands apart from the other models; list them together, "
            "and put one model's own flags after --for MODEL"
        )
    if unread:
        parser.error(f"unrecognized arguments: {' '.join(unread)}")
    return read_models(parser, flags, flags.models, sections)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The program's, and each command's."""
    parser = argparse.ArgumentParser(
        prog="tidegate", description="Serve models, or control a fleet that does."
    )
    parser.add_argument("--version", action="version", version=version("tidegate"))
    return parser, _add_commands(parser)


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
            usage=_SERVE_USAGE if name == "serve" else None,
        )
        add_flags(commands[name], *settings_classes)
    commands["serve"].add_argument(
        "models",
        nargs="*",
        default=[os.environ.get(variable("model")) or DEFAULT_MODEL],
        metavar="MODEL",
        help="a hub id or a folder; NAME=MODEL also names it and its fleet "
        f"(default: {DEFAULT_MODEL})",
    )
    commands["serve"].add_argument(
        "--for", metavar="MODEL", help="the flags up to the next --for are for this model alone"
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
    commands["route"].add_argument(
        "argument",
        nargs="*",
        metavar="NAME MODEL=WEIGHT",
        help="with no MODEL the route is shown, and with no NAME every route",
    )
    return commands


if __name__ == "__main__":
    main()

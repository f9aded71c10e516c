"""Where `tidegate serve` keeps a fleet's intent and history, and how it takes them up again."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.api.splits.file import beside
from gateway.cli.models import Model
from readiness.records import FormatError, Intent
from readiness.state_file import read_state
from tidegate.runtime.lifetime import Fatal

_WAYS_OUT = "give another --state-dir, or --fresh to start from MODEL"


@dataclass(frozen=True, slots=True)
class StateFolder:
    path: Path
    is_default: bool  # so its name says whose it is
    is_subfolder: bool = False  # of --state-dir, with such a name too

    @property
    def file(self) -> Path:
        return self.path / "state.json"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Fails now if a commit could not be kept later."""
        with contextlib.ExitStack() as stack:
            try:
                self._check_writable()
                if self.path.exists():
                    lock = stack.enter_context((self.path / "serve.lock").open("w"))
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another `tidegate serve` uses {self.path}; give another --state-dir"
                raise Fatal(message) from None
            except OSError as error:
                message = f"can't keep the fleet's state in {self.path}: {error}; see --state-dir"
                raise Fatal(message) from error
            yield

    def forget(self) -> None:
        """The last state is set aside, in case this start was a mistake."""
        for file in (self.file, beside(self.file)):
            with contextlib.suppress(FileNotFoundError):
                file.replace(f"{file}.old")

    def is_of(self, model: Model) -> bool:
        try:
            intent = self._read_intent()
        except Fatal:
            if model.settings.fresh:
                return False
            raise
        return bool(intent and intent.model and intent.model.name == model.name)

    def saved_intent(self, model_name: str) -> Intent | None:
        intent = self._read_intent()
        model = intent.model if intent else None
        if not intent or not model or model.name == model_name:
            return intent
        if not self.is_default and not self.is_subfolder:
            raise Fatal(f"{self.path} holds the state of {model.name!r}; {_WAYS_OUT}")
        return replace(intent, model=replace(model, name=model_name))

    def _read_intent(self) -> Intent | None:
        try:
            state = read_state(self.file)
        except (FormatError, OSError) as error:
            raise Fatal(f"{error}; {_WAYS_OUT}") from error
        return state.intent if state else None

    def _check_writable(self) -> None:
        if not self.is_default:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        nearest = next(each for each in (self.path, *self.path.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OSError(f"{nearest} is not a folder that this user may write to")


def state_folder(model: Model, port: int, *, shares_state_dir: bool) -> StateFolder:
    """A model finds its state whichever others are served beside it."""
    own_name = _folder_name(model)
    if not model.settings.state_dir:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return StateFolder(home.absolute() / "tidegate" / f"{own_name}-{port}", is_default=True)

    # A lone model has the folder itself, and keeps it when others join it. They get subfolders.
    given = StateFolder(Path(model.settings.state_dir).expanduser().absolute(), is_default=False)
    own = StateFolder(given.path / own_name, is_default=False, is_subfolder=True)
    if os.path.isdir(own.path) or (shares_state_dir and not given.is_of(model)):
        return own
    return given


def _folder_name(model: Model) -> str:
    source = model.source
    if os.path.isdir(os.path.expanduser(source)):
        # A link such as `latest` may come to name another model, which then has its own state.
        source = str(Path(source).expanduser().resolve())
    readable = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:64]
    # Not the name that a fleet has only because there are several.
    identity = f"{source}@{model.worker.revision or 'main'} in {model.settings.fleet or 'default'}"
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]
    return f"{readable}-{digest}"

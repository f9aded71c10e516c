"""Where `tidegate serve` keeps its fleet's intent and history, and how it takes them up again."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from readiness.records import FormatError, Intent
from readiness.state_file import read_state
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.worker_settings import WorkerSettings

_WAYS_OUT = "give another --state-dir, or --fresh to start from MODEL"


@dataclass(frozen=True, slots=True)
class StateFolder:
    path: Path
    is_default: bool  # so its name says whose it is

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
        with contextlib.suppress(FileNotFoundError):
            self.file.replace(self.path / "state.json.old")

    def saved_intent(self, model_name: str) -> Intent | None:
        try:
            state = read_state(self.file)
        except (FormatError, OSError) as error:
            raise Fatal(f"{error}; {_WAYS_OUT}") from error
        if not state:
            return None
        model = state.intent.model
        if not model or model.name == model_name:
            return state.intent
        if not self.is_default:
            raise Fatal(f"{self.path} holds the state of {model.name!r}; {_WAYS_OUT}")
        return replace(state.intent, model=replace(model, name=model_name))

    def _check_writable(self) -> None:
        if not self.is_default:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        nearest = next(each for each in (self.path, *self.path.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OSError(f"{nearest} is not a folder that this user may write to")


def state_folder(given: str | None, model: str, worker: WorkerSettings, port: int) -> StateFolder:
    if given:
        return StateFolder(Path(given).expanduser().absolute(), is_default=False)
    if os.path.isdir(os.path.expanduser(model)):
        # A link such as `latest` may come to name another model, which then has its own state.
        model = str(Path(model).expanduser().resolve())
    readable = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:64]
    identity = f"{model}@{worker.revision or 'main'} in {worker.fleet}"
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return StateFolder(
        home.absolute() / "tidegate" / f"{readable}-{digest}-{port}", is_default=True
    )

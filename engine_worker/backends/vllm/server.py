"""What vLLM says about itself: its flags, and the files that it started on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_worker.backends.vllm.spool import Files
from engine_worker.backends.vllm.translation import Abilities
from engine_worker.backends.vllm.upstream import Upstream
from engine_worker.checkpoints.files import is_hub_snapshot
from engine_worker.engines.interface import StartupError


@dataclass(frozen=True, slots=True)
class Server:
    model: dict[str, Any]  # its entry in /v1/models
    config: dict[str, Any]
    ranks: int

    @property
    def can_sleep(self) -> bool:
        return bool(self.config["model_config"].get("enable_sleep_mode"))

    @property
    def max_num_seqs(self) -> int:
        """Over all of its replicas."""
        replicas = self.config["parallel_config"]["data_parallel_size"]
        return int(self.config["scheduler_config"]["max_num_seqs"] * replicas)

    @property
    def quantization(self) -> str | None:
        method: str | None = self.config["model_config"].get("quantization")
        return method

    @property
    def transfer_backend(self) -> str | None:
        backend: str | None = (self.config.get("weight_transfer_config") or {}).get("backend")
        return backend

    def abilities(self) -> Abilities:
        grammars = self.config.get("structured_outputs_config") or {}
        has_parser = bool(grammars.get("reasoning_parser"))
        return Abilities(
            max_logprobs=self.config["model_config"]["max_logprobs"],
            priorities=self.config["scheduler_config"]["policy"] == "priority",
            speculative=bool(self.config.get("speculative_config")),
            masks=bool(self.config["model_config"].get("return_sampling_mask")),
            lark=grammars.get("backend") == "guidance",
            delays_grammars=has_parser and not grammars.get("enable_in_reasoning"),
        )

    def changes_since(self, earlier: "Server") -> list[str]:
        """In the flags that a worker tells its fleet only once."""
        before = earlier._announced_flags()
        return [
            f"{name} {value}, not {before[name]}"
            for name, value in self._announced_flags().items()
            if value != before[name]
        ]

    def _announced_flags(self) -> dict[str, object]:
        return {
            "--max-model-len": self.model["max_model_len"],
            "--dtype": self.config["model_config"]["dtype"],
            "--quantization": self.quantization,
            "--logprobs-mode": self.config["model_config"]["logprobs_mode"],
            "--max-num-seqs": self.config["scheduler_config"]["max_num_seqs"],
            "--enable-sleep-mode": self.can_sleep,
            "--weight-transfer-config": self.transfer_backend,
            "ranks": self.ranks,
        }

    def started_on(self, boot: Files) -> bool:
        """False if it may have read other tensors. It looks at the files, so it may block."""
        named = Path(self.model["root"]).expanduser()
        try:
            if not named.exists():
                return self._started_on_commit(boot.folder)
            return named.samefile(boot.folder) and not self._changed_since_start(named, boot)
        except OSError:
            return False

    def _started_on_commit(self, folder: Path) -> bool:
        """vLLM doesn't say which commit a branch was at, but it shares our cache."""
        repository = "models--" + self.model["root"].replace("/", "--")
        if not is_hub_snapshot(folder) or folder.parents[1].name != repository:
            return False
        is_pinned = self.config["model_config"].get("revision") == folder.name
        return is_pinned or list(folder.parent.iterdir()) == [folder]

    def _changed_since_start(self, named: Path, boot: Files) -> bool:
        # vLLM's id for itself is the time at which it started, in nanoseconds.
        started = str(self.config.get("instance_id"))
        if not started.isdecimal():
            return True
        # A link to the folder may have been moved, too.
        statuses = [named.lstat(), *(path.stat() for path in boot.stamps)]
        return any(status.st_ctime_ns > int(started) for status in statuses)


async def ask_server(upstream: Upstream) -> Server:
    """Raises UpstreamError or StartupError."""
    try:
        models = await upstream.get("/v1/models")
        info = await upstream.get("/server_info?config_format=json")
        if "scheduler_config" not in info["vllm_config"]:
            raise KeyError("scheduler_config")
        world = await upstream.get("/get_world_size")
        return Server(models["data"][0], info["vllm_config"], world["world_size"])
    except (LookupError, TypeError, ValueError) as error:
        raise StartupError(f"--upstream does not answer as vLLM does: {error!r}") from error

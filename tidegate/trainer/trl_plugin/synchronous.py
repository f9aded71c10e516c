"""The trainers that sample between steps, through TRL's `VLLMGeneration`: GRPO, RLOO and others."""

import threading
from collections.abc import Callable
from typing import Any

from tidegate.trainer.control import FleetError
from tidegate.trainer.ranks import on_first_rank
from tidegate.trainer.trl_plugin import patching
from tidegate.trainer.trl_plugin.keys import take_key_out_of, with_key
from tidegate.trainer.trl_plugin.logprobs import LogprobNeeds
from tidegate.trainer.trl_plugin.run import Run, all_ranks, name_run
from tidegate.trainer.trl_plugin.sampling import Json, asks_for_samples, sample
from tidegate.trainer.trl_plugin.watch import raise_unless_a_push_helps

_GENERATION = "generation.vllm_generation"
_CLIENT = "generation.vllm_client"
_NO_SAMPLES: Json = {"prompt_ids": [], "completion_ids": [], "logprobs": None}


def plug_in() -> None:
    for module in (_CLIENT, "trainer.grpo_trainer", "trainer.distillation_trainer"):
        patching.replace(module, "is_vllm_available", lambda min_version=None: True)
    patching.replace(_GENERATION, "VLLMGeneration._init_vllm", _connect)
    patching.replace(_GENERATION, "VLLMGeneration.sync_weights", _sync_weights)
    patching.wrap(_GENERATION, "VLLMGeneration.generate", _generate)
    # TRL's generation knows neither its trainer's name nor its step, so it is told when it is set.
    trainers = patching.find("trainer.base_trainer", "_BaseTrainer")
    trainers.vllm_generation = property(lambda trainer: trainer._vllm_generation, _adopt)


def _url_of(generation: Any) -> str:
    url: str | None = generation.server_base_url
    return with_key(url or f"http://{generation.server_host}:{generation.server_port}")


def _connect(generation: Any) -> None:
    if generation.mode != "server":
        raise ValueError('to train against Tidegate, set vllm_mode="server"')
    if generation.accelerator.is_main_process:
        generation.vllm_client = patching.find(_CLIENT, "VLLMClient")(
            base_url=_url_of(generation).rstrip("/"), connection_timeout=generation.server_timeout
        )
    generation.accelerator.wait_for_everyone()


def _adopt(trainer: Any, generation: Any) -> None:
    trainer._vllm_generation = generation
    if generation is not None:
        take_key_out_of(trainer.args)
        generation.tidegate = _Generation(generation, trainer)


def _ours(generation: Any) -> "_Generation":
    if not hasattr(generation, "tidegate"):
        generation.tidegate = _Generation(generation, trainer=None)
    ours: _Generation = generation.tidegate
    return ours


def _sync_weights(generation: Any) -> None:
    _ours(generation).push()


def _generate(generate: Callable[..., Any], generation: Any, *args: Any, **options: Any) -> Any:
    return _ours(generation).generate(lambda: generate(generation, *args, **options))


class _Generation:
    """Our side of a `VLLMGeneration`. Every rank calls its public methods together."""

    def __init__(self, generation: Any, trainer: Any) -> None:
        """`trainer` is None in a loop of the user's own, where each push counts as a step."""
        self._generation = generation
        self._trainer = trainer
        self._pushes = 0
        self._ranks = all_ranks(generation.accelerator)
        self._is_generating = False
        self._pushing_again = threading.Lock()
        self._failure: FleetError | None = None
        name = name_run(trainer.args if trainer else None)
        needs = _needs_of(generation, trainer)
        url = _url_of(generation)
        self._run = Run(name, url, generation.server_timeout, needs, generation.model)
        if trainer:
            trainer.tidegate_run = self._run
        if generation.accelerator.is_main_process:
            client = generation.vllm_client
            self._base_url = client.base_url
            self._ask_for_samples = client.generate
            client.generate = self._samples_or_none
            self._post_as_trl_does = client._post
            client._post = self._post
            client.image_features = _image_features
            # The gateway finds each image's tokens itself, even where they aren't one run.
            generation._place_features = lambda features, prompt_ids: features

    def push(self) -> None:
        """A commit empties the prefix cache by itself."""
        step = self._trainer.state.global_step if self._trainer else self._pushes
        if not self._push_adapter(step):
            self._run.push(self._generation._iter_named_params, step, self._ranks)
        self._pushes += 1

    def _push_adapter(self, step: int) -> bool:
        if not self._run.may_push_adapter:
            return False
        trained = [each for each in self._generation.model.parameters() if each.requires_grad]
        with self._generation._dist.gather_params(trained):  # only ZeRO-3 needs it
            return self._run.push_adapter(step, self._ranks)

    def generate(self, generate: Callable[[], Any]) -> Any:
        # Some trainers take it that the server has their first weights, or still has their last.
        if not self._run.watch.version:
            self.push()
        while True:
            self._is_generating = True
            try:
                samples = generate()
            finally:
                self._is_generating = False
            try:
                on_first_rank(self._ranks, self._raise_failure)
                return samples
            except FleetError as error:
                raise_unless_a_push_helps(error)
            self.push()

    def _samples_or_none(self, *arguments: Any, **options: Any) -> Json:
        """The other ranks wait in a broadcast of the result, so a failure is raised after that."""
        if not self._is_generating:
            return self._samples_for_the_user(*arguments, **options)
        try:
            samples: Json = self._ask_for_samples(*arguments, **options)
        except FleetError as error:
            self._failure = error
            return _NO_SAMPLES
        return samples

    def _samples_for_the_user(self, *arguments: Any, **options: Any) -> Json:
        """The user's own `rollout_func` has called TRL's client, on this rank alone."""
        while True:
            pushes = self._pushes
            try:
                samples: Json = self._ask_for_samples(*arguments, **options)
                return samples
            except FleetError as error:
                obstacle = "the other ranks can't join a push from within a rollout_func"
                raise_unless_a_push_helps(error, None if self._ranks is None else obstacle)
            with self._pushing_again:  # the function may call from several threads
                if self._pushes == pushes:
                    self.push()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _post(self, url: str, **options: Any) -> Json:
        path = url.removeprefix(self._base_url)
        if self._pushes and asks_for_samples(path):
            return sample(self._run, path, options["json"])
        reply: Json = self._post_as_trl_does(url, **options)
        return reply


def _image_features(images: list[list[Any] | None], **_: Any) -> list[Json | None]:
    """What the render route would give. Asking it would fail whenever the fleet is away."""
    as_base64 = patching.find(_CLIENT, "pil_to_base64")
    return [
        {"kwargs_data": {"image": list(map(as_base64, own))}} if own else None for own in images
    ]


def _needs_of(generation: Any, trainer: Any) -> LogprobNeeds:
    """Read before GRPO has asked the server, after which it drops masks that it can't have."""
    corrects = getattr(trainer, "vllm_importance_sampling_correction", True)
    masks_off_policy = getattr(trainer, "off_policy_mask_threshold", None) is not None
    if generation.logprobs is None or not (corrects or masks_off_policy):
        return LogprobNeeds()
    sampling = vars(generation) | generation.generation_kwargs
    return LogprobNeeds.of(sampling, masks=generation.return_sampling_mask)

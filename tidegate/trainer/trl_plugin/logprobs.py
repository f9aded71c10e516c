"""Whether a fleet's flags give the logprobs that a run trains on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

# With any other value, tokens are drawn from another distribution than the model's own.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "structured_outputs": (),
    "structured_outputs_regex": (),
}


@dataclass(frozen=True, slots=True)
class LogprobNeeds:
    settings: tuple[str, ...] = ()  # those of the run that change the distribution
    masks: bool = False

    @classmethod
    def of(cls, sampling: Mapping[str, Any], *, masks: bool) -> Self:
        given = {name: sampling[name] for name in _NEUTRAL if sampling.get(name) is not None}
        changed = tuple(name for name, value in given.items() if value not in _NEUTRAL[name])
        return cls(changed, masks)

    def why_unmet(self, server_info: Mapping[str, Any]) -> str | None:
        config = server_info["vllm_config"]["model_config"]
        missing = []
        if self.settings and config["logprobs_mode"] != "processed_logprobs":
            missing.append("--logprobs-mode processed_logprobs")
        if self.masks and not config["return_sampling_mask"]:
            missing.append("--return-sampling-mask")
        if not missing:
            return None
        return (
            f"this run sets {', '.join(self.settings)}, so it would train on wrong logprobs; "
            f"start the fleet with {' '.join(missing)}"
        )

"""Which of a model's tensors a name in a checkpoint, or from a trainer, stands for."""

from collections.abc import Callable
from dataclasses import dataclass

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD

# Trainers save these beside a language model, to estimate values. `score` is left out: a classifier
# has it in place of the language model's head, so one with tied embeddings would pass for whole.
_TRAINING_HEADS = ("v_head.", "value_head.")


def is_derived(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies, which follow from the config."""
    return name.endswith("rotary_emb.inv_freq")


def is_never_used(name: str) -> bool:
    return is_derived(name) or name.startswith(_TRAINING_HEADS)


def is_adapter_tensor(name: str) -> bool:
    return name.startswith("base_model.model.") or ".lora_" in name


@dataclass(frozen=True, slots=True)
class Naming:
    """The defaults are right for a model that holds its tensors under the names that it saves."""

    embedding: str = EMBEDDING
    head: str = LM_HEAD
    # From a tensor's name in a file to the model's name for it. It may raise WeightsError.
    rename: Callable[[str], str] = str
    # Whether the model's name is that of a tensor which the engine doesn't need.
    is_unused: Callable[[str], bool] = is_never_used
    # The other names under which a trainer may send the embedding and the head.
    aliases: tuple[str, ...] = ()
    transposed: frozenset[str] = frozenset()  # the matrices that are [inputs, outputs], as GPT-2's
    tied: frozenset[str] = frozenset()  # the weights that are used, but held under another name


USUAL_NAMING = Naming()

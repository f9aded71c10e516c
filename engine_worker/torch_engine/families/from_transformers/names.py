"""The names under which transformers saves a model's tensors, beside those that it holds."""

import re

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from engine_worker.checkpoints.fused import is_in_stack
from engine_worker.checkpoints.naming import Naming, is_never_used
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import USE_THE_SIDECAR
from engine_worker.torch_engine.families.from_transformers.modules import Modules


def naming_of(modules: Modules) -> Naming:
    names = Names(modules)
    embedding = f"{modules.paths[modules.decoder.get_input_embeddings()]}.weight"
    head = f"{modules.paths[modules.head]}.weight"
    aliases = (*names.aliases_of(embedding), *names.aliases_of(head))
    weights = {f"{modules.paths[each]}.weight": each for each in modules.for_text}
    transposed = frozenset(name for name, each in weights.items() if isinstance(each, Conv1D))
    tied = frozenset(
        name for name, each in weights.items() if "weight" in each._parameters
    ).difference(modules.tensors)
    return Naming(embedding, head, names.rename, names.is_unused, aliases, transposed, tied)


class Names:
    def __init__(self, modules: Modules) -> None:
        outer = self._outer = modules.outer
        self._held = dict.fromkeys(outer.state_dict(), True)
        self._used = set(modules.tensors)
        self._base_prefix = outer.base_model_prefix
        self._decoder_path = modules.paths[modules.decoder]

        transforms = get_model_conversion_mapping(outer)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._rearrangements = [each for each in converters if not _only_fuses(each)]

        self._unused_prefixes = tuple(f"{path}." for path in modules.unused_paths())
        head = f"{modules.paths[modules.head]}.weight"
        self._known = {*self._held, *(name for name, _ in outer.named_buffers())} - {head}
        # Such as layers for speculative decoding, and the masks that old checkpoints stored.
        self._ignored_patterns = list(outer._keys_to_ignore_on_load_unexpected or ())

    def rename(self, name: str) -> str:
        renamed, rearranged = rename_source_key(
            name, self._renamings, self._rearrangements, self._base_prefix, self._held
        )
        if rearranged and not self.is_unused(renamed):
            raise WeightsError(f"transformers rearranges {name} as it loads; {USE_THE_SIDECAR}")
        # A trainer may hold only the text model of a multimodal checkpoint.
        in_wrapper = f"{self._decoder_path}.{renamed.removeprefix('model.')}"
        return next((each for each in (renamed, name, in_wrapper) if each in self._held), renamed)

    def aliases_of(self, name: str) -> list[str]:
        """Its names in a saved checkpoint, and in a trainer that holds only the text model."""
        saved = revert_weight_conversion(self._outer, {name: torch.empty(0)})
        in_decoder = name.removeprefix(f"{self._decoder_path}.")
        without_prefix = name.removeprefix(f"{self._base_prefix}.")
        candidates = {*saved, in_decoder, f"model.{in_decoder}", without_prefix} - {name}
        return sorted(each for each in candidates if self.rename(each) == name)

    def is_unused(self, name: str) -> bool:
        """A tied head counts as used, since it must be compared with the embedding."""
        return name not in self._used and (
            name.startswith(self._unused_prefixes)
            or name in self._known
            or is_never_used(name)
            or any(re.search(pattern, name) for pattern in self._ignored_patterns)
        )


def _only_fuses(converter: WeightConverter) -> bool:
    """checkpoints/fused.py does that without transformers, and without a copy."""
    only_joins = all(type(each) in (MergeModulelist, Concatenate) for each in converter.operations)
    fuses_experts = only_joins and all("experts" in each for each in converter.source_patterns)
    return fuses_experts or all(map(is_in_stack, converter.source_patterns))

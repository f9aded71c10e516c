"""The model's own processor, which sizes an image and says what stands for it in a prompt."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import xxhash
from torch import Tensor
from transformers.models.auto import processing_auto

from engine_worker.checkpoints.files import PROCESSOR_FILES
from engine_worker.checkpoints.json_files import read_json
from engine_worker.checkpoints.library import one_line
from engine_worker.torch_engine.parameters.tensor_buffer import beside_the_steps

_CPU = torch.device("cpu")
# Some processors scale the shorter side to a fixed length, which for a thin line takes gigabytes.
_LONGEST_RATIO = 200


@dataclass(frozen=True, eq=False)
class Processed:
    """One image, in a prompt of its own."""

    arguments: dict[str, Any]  # for the model's forward pass
    text: str  # what has taken the placeholder's place

    @property
    def tokens(self) -> Tensor:
        tokens: Tensor = self.arguments["input_ids"][0]
        return tokens

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.arguments.values() if isinstance(each, Tensor))


class ImageProcessor:
    def __init__(self, folder: Path) -> None:
        """Raises whatever transformers does."""
        settings = [read_json(path) for path in sorted(folder.glob(PROCESSOR_FILES))]
        self._processor = _load(folder, settings)
        self.placeholder = str(self._processor.image_token)
        self.settings = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())
        # A tokenizer is for one thread at a time, and a large image takes much memory meanwhile.
        self._lock = threading.Lock()

    def process(
        self, picture: PIL.Image.Image, text_around: str = "", *, in_one_tile: bool = False
    ) -> Processed:
        """Any thread may call this. Raises ValueError."""
        refusal = f"the model can't take an image of {picture.width} x {picture.height} pixels"
        if max(picture.size) > _LONGEST_RATIO * min(picture.size):
            raise ValueError(f"{refusal} (one side is over {_LONGEST_RATIO} times the other)")
        cuts_tiles = getattr(self._processor.image_processor, "do_image_splitting", False)
        options = {"do_image_splitting": False} if in_one_tile and cuts_tiles else {}
        try:
            with self._lock, beside_the_steps(_CPU):
                output = self._processor(
                    text=[text_around + self.placeholder + text_around],
                    images=[[picture]],
                    add_special_tokens=False,
                    padding=False,
                    return_text_replacement_offsets=True,
                    return_tensors="pt",
                    **options,
                )
        except Exception as error:  # each family's code has its own ways to fail
            raise ValueError(f"{refusal} ({one_line(error)})") from error
        arguments = dict(output)
        ((replaced,),) = arguments.pop("text_replacement_offsets")
        return Processed(arguments, replaced["replacement"])


def _load(folder: Path, settings: list[dict[str, Any]]) -> Any:
    """As `AutoProcessor`, less the parts for video and sound, which need further libraries."""
    stated = [each["processor_class"] for each in settings if each.get("processor_class")]
    family = read_json(folder / "config.json").get("model_type", "")
    name = stated[-1] if stated else processing_auto.PROCESSOR_MAPPING_NAMES.get(family)
    own_class = name and processing_auto.processor_class_from_name(name)
    if not own_class:
        raise ValueError(f"transformers has no processor {name or family}")
    used = ("tokenizer", "image_processor")
    stand_ins: dict[str, Any] = {
        part: {} for part in own_class.get_attributes() if part not in used
    }
    lenient: Any = type(name, (own_class,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient.from_pretrained(folder, trust_remote_code=False, **stand_ins)

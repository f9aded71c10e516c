"""The start-up check that a prompt with an image gets the answers that transformers gives."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import PIL.Image
import torch
from torch import Tensor

from engine_worker.engines.images import runs_of
from engine_worker.scheduling.step import Chunk, Image, blocks_for
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.from_transformers.image_store import ImageStore
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.pool import Pool, small_pool
from tidegate.protocol.sampling import Sampling

_SIZE = (192, 128)
_TEXT = "What do you see in this picture?"
_MOST_ROWS = 16  # of the image, and of the text after it


@dataclass(frozen=True, slots=True)
class ImageTrial:
    """A prompt with text on both sides of an image, and what transformers makes of it."""

    tokens: list[int]
    image: Image
    both_ways: frozenset[str]  # as in `Features`
    image_rows: list[int]
    text_rows: list[int]
    expected: Tensor  # the probabilities after each of those rows

    @classmethod
    def run(cls, store: ImageStore, vocab_size: int) -> "ImageTrial":
        # Each tile takes a CPU seconds.
        alone = store.processor.process(_picture(), in_one_tile=True)
        prompt = store.processor.process(_picture(), text_around=_TEXT, in_one_tile=True)
        tokens = prompt.tokens.tolist()
        if max(tokens) >= vocab_size:  # on a GPU, looking it up would spoil every later step
            raise ValueError(f"the token {max(tokens)} is beyond the model's vocabulary")
        token_id = store.tokens.token_id
        placeholders = [row for row, token in enumerate(tokens) if token == token_id]
        start, end = placeholders[0], placeholders[-1] + 1
        image_rows = placeholders[:: max(1, len(placeholders) // _MOST_ROWS)]
        text_rows = list(range(end, len(tokens)))[:_MOST_ROWS]

        image = Image(b"trial", start, end, b"", store.layout_of(alone).shift, pixels=alone)
        with store.tower.encoding_once() as forget_result:
            if store.tower.reads_the_text(alone):
                store.depend_on_the_text()
                forget_result()  # that test has spoiled it
            both_ways = store.features(image).both_ways
            logits = store.tower.reference(prompt, image_rows + text_rows)
        if both_ways:
            image.both_ways = runs_of(token_id, tokens, start, end)
        return cls(tokens, image, both_ways, image_rows, text_rows, logits.softmax(-1).cpu())

    def compare(
        self, model: Model, make_executor: Callable[[Pool], Executor], tolerance: float
    ) -> None:
        """Raises ValueError if the median row of the image, or of the text after it, differs."""
        executor = make_executor(small_pool(model, blocks=blocks_for(len(self.tokens)), slots=1))
        image = self.image
        cut = image.start if image.both_ways else (image.start + image.end) // 2
        cuts = [0, cut, image.end + 1, image.end + 2, len(self.tokens)]
        steps = (Batch.of([self._chunk(*span)]) for span in itertools.pairwise(cuts))
        hidden = torch.cat([executor.run(batch).clone() for batch in steps])
        found = model.logits(hidden[self.image_rows + self.text_rows]).softmax(-1).cpu()
        moved = (found - self.expected).abs().sum(-1) / 2
        for rows in moved.tensor_split([len(self.image_rows)]):
            if not (median := float(rows.median())) <= tolerance:
                raise ValueError(f"the probabilities differ from transformers' by {median:.2g}")

    def _chunk(self, start: int, end: int) -> Chunk:
        """Every row is an output, since each scores the next token of a longer prompt."""
        return Chunk(
            tokens=[*self.tokens, 0],
            prompt_len=len(self.tokens) + 1,
            start=start,
            end=end,
            blocks=list(range(blocks_for(len(self.tokens)))),
            sampling=Sampling(max_tokens=1),
            choice=0,
            samples=False,
            scores_prompt=True,
            images=(self.image,),
        )


def _picture() -> PIL.Image.Image:
    linear, radial = PIL.Image.linear_gradient("L"), PIL.Image.radial_gradient("L")
    return PIL.Image.merge("RGB", [linear, radial, linear.rotate(90)]).resize(_SIZE)

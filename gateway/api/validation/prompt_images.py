"""Images beside prompts that a trainer has written itself, as text or as token ids."""

from collections.abc import Sequence
from itertools import groupby, islice

from gateway.api.validation.bodies import Body, Count, bad
from gateway.api.validation.validator import Validator, blaming
from gateway.images.placing import SizedImage, bad_image, place
from gateway.text.errors import TooLong
from tidegate.protocol.images import ImageTokens, PromptImage

# A prompt's images, each with the caller's name for it. One is a URL, or else base64.
Named = dict[str, str]

# As many as Qwen's smallest image has. A model may well have sampled fewer by itself.
_SHORTEST_RUN = 4


class Placeholder(Body):
    offset: Count
    length: Count


class Placeholders(Body):
    image: list[Placeholder] | None = None


class Files(Body):
    image: list[str | None] | None = None


class Features(Body):
    """vLLM's `features`. Where its render route gives tensors, ours gives the files."""

    mm_hashes: dict[str, list[str]] | None = None  # never trusted: the files are hashed again
    mm_placeholders: Placeholders | None = None  # only checked, since the prompt tells
    kwargs_data: Files | None = None


def with_features(
    prompt: list[int], features: Features, validator: Validator
) -> tuple[list[int], tuple[PromptImage, ...]]:
    """Raises ApiError."""
    if features.model_fields_set:
        validator.images.check_taken("features")
    files = features.kwargs_data or Files()
    placeholders = features.mm_placeholders or Placeholders()
    if any([*files.other_fields.values(), *placeholders.other_fields.values()]):
        raise bad("features", "only images are supported", "unsupported_parameter")
    named = {
        f"features.kwargs_data.image[{index}]": file
        for index, file in enumerate(files.image or ())
        if file
    }
    places = placeholders.image or []
    hashes = (features.mm_hashes or {}).get("image", ())
    if max(len(files.image or ()), len(places), len(hashes)) > len(named):
        raise bad("features", "each image needs its file, as /v1/chat/completions/render gives it")
    [prompt], [images] = with_images("token_ids", [prompt], [named], validator)
    for index, (image, given) in enumerate(zip(images, places, strict=False)):
        if not given.offset <= image.start < image.end <= given.offset + given.length:
            problem = f"the image's tokens are those from {image.start} up to {image.end}"
            raise bad_image(f"features.mm_placeholders.image[{index}]", problem)
    return prompt, images


def with_images(
    param: str, prompts: Sequence[str | list[int]], images: list[Named], validator: Validator
) -> tuple[list[list[int]], list[tuple[PromptImage, ...]]]:
    """Each prompt's ids, and its images in their places. Raises ApiError."""
    if not any(images):
        return [_ids_of(param, prompt, validator) for prompt in prompts], [()] * len(prompts)
    for named in images:
        for name, image in named.items():
            is_url = ":" in image[:16]
            validator.images.add(image if is_url else f"data:;base64,{image}", name)
    with blaming(param):
        sized = iter(validator.images.all_sized(prompts=sum(map(bool, images))))
    tokens = validator.card.images
    assert tokens
    all_ids = []
    placed = []
    for prompt, named in zip(prompts, images, strict=True):
        own = list(islice(sized, len(named)))
        ids = _ids_of(param, prompt, validator)
        if own:
            ids = _expanded(param, prompt, ids, own, tokens, validator)
        all_ids.append(ids)
        placed.append(place(ids, own, tokens.token_id))
    return all_ids, placed


def check_has_no_image(param: str, prompt: list[int], validator: Validator, remedy: str) -> None:
    """For a prompt that came without images, to which the model would give a blind answer."""
    tokens = validator.card.images
    if not tokens or prompt.count(tokens.token_id) < _SHORTEST_RUN:
        return
    for token, run in groupby(prompt):
        if token == tokens.token_id and (length := len(list(run))) >= _SHORTEST_RUN:
            raise bad_image(param, f"has {length} image tokens in a row, but no image; {remedy}")


def _ids_of(param: str, prompt: str | list[int], validator: Validator) -> list[int]:
    return validator.encode(param, prompt) if isinstance(prompt, str) else prompt


def _expanded(
    param: str,
    prompt: str | list[int],
    ids: list[int],
    images: list[SizedImage],
    tokens: ImageTokens,
    validator: Validator,
) -> list[int]:
    """A prompt may have one placeholder for each image, or the processor's tokens already."""
    needed = sum(image.ids.count(tokens.token_id) for image in images)
    context = validator.card.max_model_len
    if needed > context:
        with blaming(param):
            raise TooLong(context)
    if ids.count(tokens.token_id) == needed:
        return ids
    placeholder = validator.encode(param, tokens.placeholder, add_special_tokens=False)[-1]
    if ids.count(placeholder) != len(images):
        problem = (
            f"{len(images)} images need either one {tokens.placeholder} each, or {needed} of token "
            f"{tokens.token_id} in all; the prompt has {ids.count(tokens.token_id)} of that"
        )
        raise bad_image(param, problem)
    if isinstance(prompt, str):
        first, *rest = prompt.split(tokens.placeholder)
        texts = (image.text + text for image, text in zip(images, rest, strict=False))
        return validator.encode(param, first + "".join(texts))
    remaining = iter(images)
    return [id for each in ids for id in (next(remaining).ids if each == placeholder else [each])]

"""Where images lie among a prompt's tokens."""

from typing import NamedTuple

from gateway.images.files import CheckedFile
from tidegate.protocol.images import PromptImage
from tidegate.runtime.errors import ApiError


class SizedImage(NamedTuple):
    """An image, and what the model's processor writes for it."""

    param: str  # the caller's name for it
    checked: CheckedFile
    text: str
    ids: list[int]  # of that text


def bad_image(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, "invalid_image")


def place(prompt: list[int], images: list[SizedImage], token_id: int) -> tuple[PromptImage, ...]:
    """Raises ApiError unless the prompt's image tokens are just those of these, in order."""
    placed = []
    end = 0
    for image in images:
        span = _span_in(image.ids, token_id)
        try:
            start = prompt.index(token_id, end)
        except ValueError:
            raise _other_tokens(image, token_id) from None
        end = start + len(span)
        if prompt[start:end] != span:
            raise _other_tokens(image, token_id)
        file, digest, width, height = image.checked
        placed.append(PromptImage(digest, start, end, width, height, file))
    if images and token_id in prompt[end:]:
        raise _other_tokens(images[-1], token_id)
    return tuple(placed)


def _span_in(ids: list[int], token_id: int) -> list[int]:
    """From the first image token to the last. What is around them may merge with the text."""
    return ids[ids.index(token_id) : len(ids) - ids[::-1].index(token_id)]


def _other_tokens(image: SizedImage, token_id: int) -> ApiError:
    size = f"{image.checked.width} by {image.checked.height} pixels"
    problem = (
        f"the prompt's image tokens don't fit the image: the model's processor makes "
        f"{image.ids.count(token_id)} of token {token_id} from its {size}, and only images may "
        "have that token"
    )
    return bad_image(image.param, problem)

"""Images on a link.

A submit names its images by digest. Their files go beside the link, on other connections, so that
no abort or heartbeat waits behind one. The worker holds the request and asks for those it lacks.
"""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, TypeAdapter

# Among the features in a worker's report, if its model takes images.
IMAGES = "images"

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # a file's SHA-256
_Pixels = Annotated[int, Field(ge=1)]


@dataclass(frozen=True, slots=True)
class ImageTokens:
    """How a model's prompts show images."""

    placeholder: str  # the token that a template writes, and the processor replaces with a text
    token_id: int  # of the tokens in that text whose embeddings come from the image
    settings: str = ""  # a hash of the processor's, which the model's digest leaves out


@dataclass(frozen=True, slots=True)
class ImageText:
    """The reply to `GET /image-text`: what takes the placeholder's place, for one size of image."""

    text: str = ""
    refusal: str | None = None  # why the processor takes no image of that size


@dataclass(slots=True)
class PromptImage:
    """One image of a prompt."""

    digest: Digest
    start: Annotated[int, Field(ge=0)]  # the position of its first `ImageTokens.token_id`
    end: int  # the position after its last; other tokens may lie between
    width: _Pixels  # when it is upright
    height: _Pixels
    file: bytes = field(default=b"", repr=False)  # a worker fills it in when it has arrived


parse_image_text = TypeAdapter(ImageText).validate_json

"""What the bodies of control calls share."""

from collections.abc import Collection
from typing import Annotated, ClassVar, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request

from gateway.api.validation.bodies import Body, Whole, bad, load_json, validate
from gateway.settings import GatewaySettings

B = TypeVar("B", bound=Body)

Label = Annotated[str, Field(min_length=1, max_length=256)]
Lease = Annotated[float, Field(ge=1, le=3600)]  # seconds
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]
Host = Annotated[str, Field(min_length=1, max_length=255)]
Port = Annotated[int, Field(ge=1, le=65535), Whole]
Rank = Annotated[int, Field(ge=1, le=65535), Whole]


class ControlBody(Body):
    """It refuses a field that it doesn't know."""

    model_config = ConfigDict(extra="forbid")
    harmless: ClassVar[tuple[str, ...]] = ()  # other servers' fields, which change nothing here

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        for name in given:
            if name not in known and name not in cls.harmless:
                # Unlike a plain ValueError, this says where the field is in a nested body.
                context = {"error": why_unknown(known)}
                raise ValidationError.from_exception_data(
                    cls.__name__,
                    [{"type": "value_error", "loc": (name,), "input": None, "ctx": context}],
                )
        return {name: value for name, value in given.items() if name in known}


class UpdateCall(ControlBody):
    update_id: Annotated[int, Whole] | None = None


def read_body(request: Request, model: type[B], settings: GatewaySettings) -> B:
    """A call may come with no body at all."""
    body = request.state.body
    is_empty = body.strip() in (b"", b"null")
    return validate(model, {} if is_empty else load_json(body, settings.max_json_depth))


def why_unknown(known: Collection[str], place: str = "field") -> str:
    return f"unknown {place}; this call takes {', '.join(known) or 'none'}"


def check_backend(param: str, backend: str | None, workers_backend: str) -> None:
    if backend == "nccl" and workers_backend != "nccl":
        raise bad(
            param,
            "nccl needs workers on CUDA; use gloo, a checkpoint's folder or tidegate.TrainerClient",
        )

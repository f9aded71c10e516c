"""What a model does, and the refusal of a route that asks it for something else."""

from gateway.api.validation.bodies import bad
from gateway.text.codec import ServedModel
from tidegate.protocol.model import ModelCard
from tidegate.protocol.pooling import Pooling, Task
from tidegate.runtime.errors import ApiError


def describe_task(card: ModelCard) -> dict[str, object]:
    """For /v1/models."""
    pooling = card.pooling
    if not pooling:
        return {"task": "generate"}
    if pooling.task == "classify":
        return {"task": "classify", "labels": pooling.labels}
    return {"task": "embed", "dimensions": pooling.default_dimensions or pooling.dimensions}


def check_generates(card: ModelCard) -> None:
    if card.pooling:
        raise wrong_task(card, "generate text")


def check_takes_messages(model: ServedModel) -> None:
    if model.card.pooling and not model.files.chat_templates:
        raise bad("messages", "this model has no chat template; send a text")


def pooling_for(card: ModelCard, task: Task, wanted: str) -> Pooling:
    """`wanted` completes "it can't"."""
    if not card.pooling or card.pooling.task != task:
        raise wrong_task(card, wanted)
    return card.pooling


def wrong_task(card: ModelCard, wanted: str) -> ApiError:
    pooling = card.pooling
    if not pooling:
        does = "generates text"
        routes = "/v1/chat/completions or /v1/completions"
    elif pooling.task == "embed":
        does = "gives embeddings"
        routes = "/v1/embeddings"
    elif pooling.dimensions == 1:
        does = "gives a text or a pair one score"
        routes = "/v1/rerank, /v1/score or /classify"
    else:
        does = f"classifies texts under {pooling.dimensions} labels"
        routes = "/classify"
    return bad("model", f"{card.name!r} {does}, and can't {wanted}; call {routes}", "wrong_task")

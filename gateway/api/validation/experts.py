"""The checks on a request for routed experts."""

from dataclasses import replace

from gateway.api.validation.bodies import bad
from gateway.settings import GatewaySettings
from gateway.valid_request import ExpertDemand, ValidRequest
from tidegate.protocol.experts import first_position
from tidegate.protocol.model import ModelCard

NEEDS_FLAG = "needs workers with --enable-return-routed-experts"


def with_routed_experts(
    request: ValidRequest, start: int, param: str, card: ModelCard, settings: GatewaySettings
) -> ValidRequest:
    """Each choice gets the rows from position `start`, or `OUTPUT_ONLY`. Raises ApiError."""
    if not card.routed_experts:
        raise bad(param, NEEDS_FLAG, "unsupported_parameter")
    demand = ExpertDemand(card.routed_experts, settings.max_routed_experts, param)
    lengths = [len(prompt) for prompt in request.prompts]
    if start > min(lengths):
        raise bad(param, f"the start, {start}, is beyond the prompt's {min(lengths)} tokens")
    rows = request.n * sum(length - first_position(start, length) for length in lengths)
    if demand.ids_in(rows) > demand.most_ids:
        raise demand.error()
    sampling = replace(request.sampling, routed_experts_start=start)
    return request._replace(sampling=sampling, experts=demand)

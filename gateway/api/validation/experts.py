"""The ways to ask for routed experts, and their checks. All of these raise ApiError."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gateway.api.validation.bodies import AllowsFloat, Body, Count, bad
from gateway.api.validation.validator import Validator
from gateway.settings import GatewaySettings
from gateway.valid_request import ExpertDemand, ExpertForm, ValidRequest
from tidegate.protocol.experts import OUTPUT_ONLY, first_position
from tidegate.protocol.model import ModelCard


class VllmExpertFields(Body):
    routed_experts_prompt_start: Count | None = None


class SglangExpertFields(Body):
    return_routed_experts: bool | None = None
    routed_experts_start_len: Annotated[int, Field(ge=OUTPUT_ONLY), AllowsFloat] | None = None


class ExpertFields(VllmExpertFields, SglangExpertFields):
    """Chat and completions take either server's."""


def as_vllm_asks(
    request: ValidRequest,
    fields: VllmExpertFields,
    validator: Validator,
    form: ExpertForm = "vllm",
    prefix: str = "",
) -> ValidRequest:
    """The workers' flag decides. verifiers sends a start whether or not it wants any rows."""
    if not validator.card.routed_experts:
        return request
    start = fields.routed_experts_prompt_start or 0
    param = f"{prefix}routed_experts_prompt_start"
    return with_routed_experts(request, start, param, validator.card, validator.settings, form)


def as_sglang_asks(
    request: ValidRequest, fields: SglangExpertFields, validator: Validator
) -> ValidRequest:
    if not fields.return_routed_experts:
        return request
    start = fields.routed_experts_start_len or 0
    param = "routed_experts_start_len" if start else "return_routed_experts"
    return with_routed_experts(request, start, param, validator.card, validator.settings, "sglang")


def as_either_asks(
    request: ValidRequest, fields: ExpertFields, validator: Validator, *, stream: bool | None
) -> ValidRequest:
    """vLLM adds them to every unstreamed reply. Here only a trainer's is made so much larger."""
    if request.turn_start:  # whose rows begin where its trajectory's end
        for param in ("return_routed_experts", "routed_experts_prompt_start"):
            if getattr(fields, param):
                raise bad(param, "under an episode, routed experts go to the trajectory")
        return request
    if fields.return_routed_experts:
        if fields.routed_experts_prompt_start:
            problem = "with return_routed_experts, use routed_experts_start_len"
            raise bad("routed_experts_prompt_start", problem)
        request = as_sglang_asks(request, fields, validator)
        if request.n * len(request.prompts) > 1:
            problem = "sglext has room for one choice's; for more, use routed_experts_prompt_start"
            raise bad("return_routed_experts", problem)
        return request
    if fields.routed_experts_prompt_start is not None or (request.is_trainers and not stream):
        return as_vllm_asks(request, fields, validator)
    return request


def with_routed_experts(
    request: ValidRequest,
    start: int,
    param: str,
    card: ModelCard,
    settings: GatewaySettings,
    form: ExpertForm | None = None,
) -> ValidRequest:
    """Each choice gets the rows from position `start`, or `OUTPUT_ONLY`."""
    if not card.routed_experts:
        problem = "needs workers with --enable-return-routed-experts"
        raise bad(param, problem, "unsupported_parameter")
    demand = ExpertDemand(card.routed_experts, settings.max_routed_experts, param, form)
    lengths = [len(prompt) for prompt in request.prompts]
    if start > min(lengths):
        raise bad(param, f"{start} is beyond the prompt, which has {min(lengths)} tokens")
    rows = request.n * sum(length - first_position(start, length) for length in lengths)
    if demand.ids_in(rows) > demand.most_ids:
        raise demand.error()
    sampling = replace(request.sampling, routed_experts_start=start)
    return request._replace(sampling=sampling, experts=demand)

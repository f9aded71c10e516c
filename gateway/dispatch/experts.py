"""Gives each choice of a request the routed experts that its workers send."""

import base64

from gateway.text.choice import Choice
from gateway.text.experts import RoutedExperts
from gateway.valid_request import ExpertDemand, ValidRequest
from tidegate.protocol.experts import EncodedRows, first_position


class ExpertCollector:
    def __init__(self, demand: ExpertDemand, valid: ValidRequest, choices: list[Choice]) -> None:
        assert valid.sampling.routed_experts_start is not None
        self.demand = demand
        self._rows = 0
        self._shared: dict[int, list[bytes]] = {}  # by prompt: the newest that a worker has sent
        for choice in choices:
            prompt_len = len(valid.prompts[choice.prompt])
            start = first_position(valid.sampling.routed_experts_start, prompt_len)
            choice.routed_experts = RoutedExperts(demand.shape, start, end=start)

    @property
    def ids(self) -> int:
        """How many its reply has so far."""
        return self.demand.ids_in(self._rows)

    def add_shared(self, choice: Choice, rows: EncodedRows) -> None:
        """For the choices of its prompt that have no rows yet."""
        position, text = rows
        assert choice.routed_experts is not None
        if position == choice.routed_experts.start:
            self._shared[choice.prompt] = []
        self._shared[choice.prompt].append(base64.b64decode(text))

    def add_own(self, choice: Choice, rows: EncodedRows) -> None:
        position, text = rows
        experts = choice.routed_experts
        assert experts is not None
        before = len(experts)
        if not before and position > experts.start:
            experts.begin_with(self._shared[choice.prompt])
        experts.add(position, base64.b64decode(text))
        self._rows += len(experts) - before

"""The reference for the simulated engine, whose every token can be predicted."""

import math
from itertools import product

from loadtest.chaos.history import Exchange, History, Json, Period, WeightVersion
from loadtest.chaos.spans import Label, spans_of
from loadtest.harness.simulation import expected_tokens


class SimulatedReference:
    def __init__(self, history: History) -> None:
        self.tokens_checked = 0
        self._history = history
        versions = history.servable_versions() | history.adapters
        self._checkpoints = {label: version.checkpoint for label, version in versions.items()}

    def flaw_in_labelled(self, exchange: Exchange, index: int, spans: list[Json]) -> str | None:
        tokens = exchange.outputs[index].tokens
        self.tokens_checked += len(tokens)
        if self._predict(exchange, index, spans) != tokens:
            return f"the tokens are not those of their labels, {spans}"
        return None

    def flaw_in_unlabelled(self, exchange: Exchange, index: int) -> str | None:
        """The tokens may come from any versions, so long as they never go back to an older one."""
        output = exchange.outputs[index]
        self.tokens_checked += len(output.tokens)
        history = self._history
        name = exchange.request.adapter
        bases = _live_during(exchange.period, history.servable_versions())
        adapters = _live_during(exchange.period, history.versions_of(name)) if name else [None]

        def gives(label: Label, position: int) -> bool:
            if output.labels and output.labels[position] != label.version:
                return False
            predicted = self._predict(exchange, index, spans_of([label]), skip=position)
            return predicted == [output.tokens[position]]

        # The places in `bases` and in `adapters` that may have given the last token.
        possible = [(0, 0)]
        for position in range(len(output.tokens)):
            possible = [
                (base, adapter)
                for base, adapter in product(range(len(bases)), range(len(adapters)))
                if any(base >= before[0] and adapter >= before[1] for before in possible)
                and gives(Label(bases[base], adapters[adapter]), position)
            ]
            if not possible:
                return f"no weights give token {position}"
        return None

    def _predict(
        self, exchange: Exchange, index: int, spans: list[Json], skip: int = 0
    ) -> list[int]:
        """The tokens that `spans` must hold, if they follow the choice's first `skip` tokens."""
        seed = exchange.request.seed
        return expected_tokens(
            prompt=[*exchange.prompt, *exchange.outputs[index].tokens[:skip]],
            spans=spans,
            checkpoints=self._checkpoints,
            seed=seed,
            choice=index if seed else 0,  # greedy choices are all alike
        )


def _live_during(period: Period, versions: dict[str, WeightVersion]) -> list[str]:
    """Each is offered only after the call that committed the one before it has returned."""
    labels: list[str] = []
    for label, version in versions.items():
        if version.committed_by < period.began:
            labels.clear()
        labels.append(label)
        if period.ended < version.committed_by < math.inf:
            break
    return labels

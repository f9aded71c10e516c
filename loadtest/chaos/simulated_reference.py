"""The reference for the simulated engine, whose every token can be predicted."""

from loadtest.chaos.history import Exchange, History, Json
from loadtest.chaos.spans import spans_of
from loadtest.harness.simulation import expected_tokens


class SimulatedReference:
    def __init__(self, history: History) -> None:
        self.tokens_checked = 0
        versions = history.servable_versions()
        self._checkpoints = {label: version.checkpoint for label, version in versions.items()}

    def flaw_in_labelled(self, exchange: Exchange, index: int, spans: list[Json]) -> str | None:
        tokens = exchange.outputs[index].tokens
        self.tokens_checked += len(tokens)
        if self._predict(exchange, index, spans) != tokens:
            return f"the tokens are not those of their labels, {spans}"
        return None

    def flaw_in_unlabelled(self, exchange: Exchange, index: int) -> str | None:
        """The tokens may come from any versions, so long as they never go back to an older one."""
        tokens = exchange.outputs[index].tokens
        self.tokens_checked += len(tokens)
        candidates = list(self._checkpoints)
        for position, token in enumerate(tokens):
            while candidates:
                one_token = spans_of([candidates[0]])
                if self._predict(exchange, index, one_token, skip=position) == [token]:
                    break
                del candidates[0]
            if not candidates:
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

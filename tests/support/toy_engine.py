"""An engine for state machines.

Each KV slot records what it was computed from, so a wrong read shows. It also keeps state for each
sequence, which can be neither cut back nor skipped ahead, as a recurrent layer's can't.
"""

from dataclasses import replace

from engine_worker.scheduling.step import BLOCK_SIZE, Result, has_penalty


def token_after(tokens):
    return hash(tuple(tokens)) % 5


class ToyEngine:
    def __init__(self):
        self.slots = {}
        self.last_results = []
        self.states = {}  # for each sequence, the tokens that it has seen, and its list of blocks

    def drop_state(self, sequences):
        for id in sequences:
            self.states.pop(id, None)

    def step(self, chunks, generation=0):
        """Results, and for each chunk the generations whose KV it read."""
        chunks = [self._with_its_token(chunk) for chunk in chunks]
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                self.slots[_slot(chunk, position)] = tuple(chunk.tokens[: position + 1]), generation
            self._advance_state(chunk)
        generations = []
        for chunk in chunks:
            read = [self.slots[_slot(chunk, position)] for position in range(chunk.end)]
            for position, (prefix, _) in enumerate(read):
                assert prefix == tuple(chunk.tokens[: position + 1])
            generations.append({generation for _, generation in read})
        results = [Result(token_after(chunk.tokens) if chunk.samples else None) for chunk in chunks]
        self.last_results = results
        return results, generations

    def spoil(self, chunks):
        """As if their step had failed."""
        for chunk in chunks:
            if chunk.sequence in self.states:
                self.states[chunk.sequence] = None, None
            for position in range(chunk.start, chunk.end):
                self.slots[_slot(chunk, position)] = None, None

    def _advance_state(self, chunk):
        if chunk.sequence in self.states:
            seen, blocks = self.states[chunk.sequence]
            assert seen == chunk.tokens[: chunk.start]
            assert blocks is chunk.blocks  # a sequence that has lost its memory gets a new list
        self.states[chunk.sequence] = chunk.tokens[: chunk.end], chunk.blocks

    def _with_its_token(self, chunk):
        if chunk.follows is None:
            return chunk
        assert not (chunk.grammar or has_penalty(chunk.sampling) or chunk.scores_prompt)
        assert chunk.start == len(chunk.tokens) == chunk.end - 1
        return replace(chunk, tokens=[*chunk.tokens, self.last_results[chunk.follows].token])


def _slot(chunk, position):
    return chunk.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

"""An engine for state machines.

Each position's KV and each recurrent state records what it was computed from, so a wrong read
shows. As in a real engine, a state can be neither cut back nor skipped ahead.
"""

from dataclasses import replace

from engine_worker.scheduling.step import BLOCK_SIZE, Result, has_penalty


def token_after(tokens):
    return hash(tuple(tokens)) % 5


def content_of(holder):
    """The tokens of a chunk or a sequence, with each image's hash in place of its placeholders."""
    content = list(holder.tokens)
    for image in holder.images:
        content[image.start : image.end] = [image.hash] * (image.end - image.start)
    return tuple(content)


class ToyEngine:
    def __init__(self, plan):
        self.plan = plan
        self.windows = [None, *plan.window_blocks]
        self.kv = {}  # by window, block and row: the content up to there, and the generation
        self.states = {}  # by slot: the content that it has seen, and the generations that made it
        self.last_results = []

    def step(self, chunks, generation=0):
        """Results, and for each chunk the generations whose KV and state it read."""
        chunks = [self._with_its_token(chunk) for chunk in chunks]
        for chunk in chunks:
            runs = [run for image in chunk.images for run in image.both_ways]
            assert not any(run.start < chunk.end < run.stop for run in runs)
            content = content_of(chunk)
            for window in self.windows:
                blocks = chunk.blocks_of(window)
                self.write(window, blocks, range(chunk.start, chunk.end), content, generation)
        generations = [self._attend(chunk) for chunk in chunks]
        if self.plan.slots:
            self._advance_states(chunks, generation)
            for chunk, read in zip(chunks, generations, strict=True):
                read |= self.states[chunk.slot][1]
        results = [Result(token_after(chunk.tokens) if chunk.samples else None) for chunk in chunks]
        self.last_results = results
        return results, generations

    def write(self, window, blocks, positions, content, generation):
        for position in positions:
            self.kv[_place(window, blocks, position)] = content[: position + 1], generation

    def read(self, window, blocks, positions, content):
        """The generations of these positions' KV, which must be that of `content`."""
        generations = set()
        for position in positions:
            prefix, generation = self.kv[_place(window, blocks, position)]
            assert prefix == content[: position + 1]
            generations.add(generation)
        return generations

    def spoil(self, chunks):
        """As if their step had failed."""
        for chunk in chunks:
            for slot in (chunk.slot, chunk.save):
                self.states.pop(slot, None)
            for window in self.windows:
                self.write(window, chunk.blocks_of(window), range(chunk.start, chunk.end), (), None)

    def _attend(self, chunk):
        content = content_of(chunk)
        generations = set()
        for window in self.windows:
            seen = range(first_seen(chunk.start, window), chunk.end)
            generations |= self.read(window, chunk.blocks_of(window), seen, content)
        return generations

    def _advance_states(self, chunks, generation):
        written = [chunk.slot for chunk in chunks]
        written += [chunk.save for chunk in chunks if chunk.save is not None]
        assert len(set(written)) == len(written) and max(written) < self.plan.slots
        for chunk in chunks:
            assert chunk.restore not in written
            source = chunk.slot if chunk.restore is None else chunk.restore
            seen, generations = self.states[source] if chunk.start else ((), set())
            content = content_of(chunk)
            assert seen == content[: chunk.start]
            self.states[chunk.slot] = content[: chunk.end], generations | {generation}
            if chunk.save is not None:
                self.states[chunk.save] = self.states[chunk.slot]

    def _with_its_token(self, chunk):
        if chunk.follows is None:
            return chunk
        assert not (chunk.grammar or has_penalty(chunk.sampling) or chunk.scores_prompt)
        assert chunk.start == len(chunk.tokens) == chunk.end - 1
        return replace(chunk, tokens=[*chunk.tokens, self.last_results[chunk.follows].token])


def first_seen(position, window):
    return max(0, position + 1 - window) if window else 0


def _place(window, blocks, position):
    return window, blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

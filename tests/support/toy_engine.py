"""An engine for state machines.

Each position's KV and each recurrent state records what it was computed from, so a wrong read
shows. As in a real engine, a state can be neither cut back nor skipped ahead. If two pools
share memory, a write to one spoils what the other has in that slab.
"""

from dataclasses import replace

from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.slab_layout import Stack, lay_out
from engine_worker.scheduling.step import BLOCK_SIZE, Result


def shared_plan(slabs, main, other, window=None):
    """Two pools over one memory, each as (layers, bytes). The other has a window, or states."""
    layouts = (
        lay_out(Stack(*main), Stack(*other), slabs),
        lay_out(Stack(*other), Stack(*main), slabs),
    )
    blocks, others = (layout.blocks for layout in layouts)
    return MemoryPlan(blocks, {window: others} if window else {}, 0 if window else others, layouts)


def token_after(tokens):
    return hash(tuple(tokens)) % 5


def content_of(holder):
    """The tokens of a chunk or a sequence, with each image's hash in place of its placeholders."""
    content = list(holder.tokens)
    for image in holder.images:
        content[image.start : image.end] = [image.hash] * (image.end - image.start)
    return tuple(content)


def maker_of(holder, generation):
    """What a chunk's or a sequence's KV records of its weights, and of its adapter if any."""
    return (generation, holder.adapter) if holder.adapter else generation


class ToyEngine:
    routed_experts = None

    def __init__(self, plan):
        self.plan = plan
        self.windows = [None, *plan.window_blocks]
        self.kv = {}  # by window, block and row: the content up to there, and the generation
        self.states = {}  # by slot: the content that it has seen, and the generations that made it
        self.last_results = []
        self._written_by = {}  # by slab: 0 for the main pool, and 1 for the other

    def step(self, chunks, generation=0):
        """Results, and for each chunk the generations whose KV and state it read."""
        chunks = [self._with_its_token(chunk) for chunk in chunks]
        for chunk in chunks:
            runs = [run for image in chunk.images for run in image.both_ways]
            assert not any(run.start < chunk.end < run.stop for run in runs)
            content = content_of(chunk)
            for window in self.windows:
                blocks = chunk.blocks_of(window)
                maker = maker_of(chunk, generation)
                self.write(window, blocks, range(chunk.start, chunk.end), content, maker)
        generations = [self._attend(chunk) for chunk in chunks]
        if self.plan.slots:
            self._advance_states(chunks, generation)
            for chunk, read in zip(chunks, generations, strict=True):
                read |= self.states[chunk.slot][1]
        results = [Result(token_after(chunk.tokens) if chunk.samples else None) for chunk in chunks]
        self.last_results = results
        return results, generations

    def write(self, window, blocks, positions, content, generation):
        for block in {blocks[position // BLOCK_SIZE] for position in positions}:
            self._overwrite(1 if window else 0, block)
        for position in positions:
            self.kv[_place(window, blocks, position)] = content[: position + 1], generation

    def write_state(self, slot, content, generations):
        self._overwrite(1, slot)
        self.states[slot] = content, generations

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

    def _overwrite(self, pool, block):
        if not self.plan.sharing:
            return
        slab = self.plan.sharing[pool].slab_of(block)
        before = self._written_by.get(slab, pool)
        self._written_by[slab] = pool
        for lost in self.plan.sharing[before].blocks_in(slab) if before != pool else []:
            if before and self.plan.slots:
                self.states.pop(lost, None)
                continue
            for row in range(BLOCK_SIZE):
                self.kv.pop((self.windows[before], lost, row), None)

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
            makers = generations | {maker_of(chunk, generation)}
            self.write_state(chunk.slot, content[: chunk.end], makers)
            if chunk.save is not None:
                self.write_state(chunk.save, *self.states[chunk.slot])

    def _with_its_token(self, chunk):
        if chunk.follows is None:
            return chunk
        assert not (chunk.grammar or chunk.scores_prompt)
        assert chunk.start == len(chunk.tokens) == chunk.end - 1
        return replace(chunk, tokens=[*chunk.tokens, self.last_results[chunk.follows].token])


def first_seen(position, window):
    return max(0, position + 1 - window) if window else 0


def _place(window, blocks, position):
    return window, blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

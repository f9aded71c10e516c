"""A simulated worker whose answers are cued by what its prompts hold.

Run as a module in place of the worker's, on the tiny checkpoint. An agent writes its own prompts,
so the script is in a folder that the worker shares with the test, named by SCRIPT_FOLDER.
"""

import json
import os
import zlib
from array import array
from pathlib import Path

from engine_worker import main
from engine_worker.engines.simulated import SimulatedEngine
from engine_worker.scheduling.step import Result
from loadtest.harness.checkpoints import EOS, byte_tokenizer
from loadtest.harness.waiting import wait_for

# Here in an answer, the model writes dots until the test lets it go on.
STALL = "^"


class Script:
    def __init__(self, folder):
        self._cues = folder / "cues.json"
        self._prompts = folder / "prompts.jsonl"
        self.stalled = folder / "stalled"
        self.released = folder / "released"
        self._released_once = folder / "released-once"

    def begin(self, cues):
        """`cues` has answers by their cues. The last cue that a prompt holds chooses its answer."""
        self._cues.write_text(json.dumps(cues))
        self._prompts.write_text("")
        self.stalled.unlink(missing_ok=True)
        self.released.unlink(missing_ok=True)

    def release_once(self):
        """The answer that has stalled goes on, and a later one stalls again."""
        self._released_once.touch()
        wait_for(lambda: not self._released_once.exists())

    def goes_on(self):
        if self._released_once.exists():
            self.stalled.unlink()
            self._released_once.unlink()
            return True
        self.stalled.touch()
        return self.released.exists()

    def prompts(self):
        return [json.loads(line) for line in self._prompts.read_text().splitlines()]

    def answer_to(self, prompt):
        with self._prompts.open("a") as file:
            print(json.dumps(prompt), file=file)
        cues = json.loads(self._cues.read_text())
        return next((cues[cue] for cue in reversed(cues) if cue in prompt), "I have no cue.")


def logprob_of(token, before, salt):
    """Made up from the weights and from every token that the model has seen."""
    return -(zlib.crc32(array("i", [*before, token]), salt % 2**32) % 1000 + 1) / 100


def _install(script):
    tokenizer = byte_tokenizer()
    stall, dot = tokenizer.encode(STALL + ".").ids
    answers = {}  # by the request's seed, which outlasts a recompute

    def compute(engine, chunk, salt):
        if not chunk.samples:
            return Result()
        if chunk.sampling.seed not in answers:
            prompt = tokenizer.decode(chunk.tokens[: chunk.prompt_len], skip_special_tokens=False)
            answers[chunk.sampling.seed] = tokenizer.encode(script.answer_to(prompt)).ids
        answer = answers[chunk.sampling.seed]
        position = chunk.end - chunk.prompt_len
        if answer[position : position + 1] == [stall]:
            answer[position : position + 1] = [dot] if script.goes_on() else [dot, stall]
        result = Result(token=answer[position] if position < len(answer) else EOS)
        if chunk.sampling.logprobs is not None:
            before = [*chunk.tokens[: chunk.end - 1], engine._last_token(chunk)]
            result.score = logprob_of(result.token, before, salt), 1, []
        return result

    SimulatedEngine._compute = compute


if __name__ == "__main__":
    _install(Script(Path(os.environ["SCRIPT_FOLDER"])))
    main.main()

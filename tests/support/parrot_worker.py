"""A simulated worker that says what its prompt has between ^ and $, byte by byte, and fails at a ~.

Run as a module in place of the worker's, on the tiny checkpoint.
"""

from engine_worker import main
from engine_worker.engines.simulated import SimulatedEngine
from engine_worker.scheduling.step import Result
from loadtest.harness.checkpoints import EOS, byte_tokenizer

if __name__ == "__main__":
    begin, end, failure = map(byte_tokenizer().token_to_id, "^$~")
    compute = SimulatedEngine._compute

    def parrot(engine, chunk, salt):
        result = compute(engine, chunk, salt)
        if chunk.samples and begin in chunk.tokens[: chunk.prompt_len]:
            generated = chunk.end - chunk.prompt_len
            token = chunk.tokens[chunk.tokens.index(begin) + 1 + generated]
            if token == failure:
                return Result(error="its logits are NaN")
            result.token = EOS if token == end else token
        return result

    SimulatedEngine._compute = parrot
    main.main()

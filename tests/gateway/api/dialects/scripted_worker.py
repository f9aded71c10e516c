"""A simulated worker that acts out a script from its prompt: one answer for each of its turns.

Run as a module in place of the worker's, on the tiny checkpoint with a ChatML template. It obeys
the request's grammar, and fails the request where the script would break that.
"""

from engine_worker import main
from engine_worker.engines.simulated import SimulatedEngine
from engine_worker.scheduling.step import Result
from loadtest.harness.checkpoints import EOS, byte_tokenizer

_SEPARATOR = "¶"
_TURN = "<|im_start|>assistant"
FAILURE = "~"


def script(*answers):
    """For the user's message. An answer is chosen by how many turns the assistant has had."""
    # In hex, so that the prompt shows no markup that the model has not written itself.
    return "".join(_SEPARATOR + answer.encode().hex() for answer in answers) + _SEPARATOR


def _answer_to(prompt, tokenizer):
    text = tokenizer.decode(prompt, skip_special_tokens=False)
    _, *answers, _ = text.split(_SEPARATOR)
    answer = bytes.fromhex(answers[text.count(_TURN) - 1]).decode()
    return tokenizer.encode(answer).ids


def _install():
    tokenizer = byte_tokenizer()
    answers = {}

    def compute(engine, chunk, salt):
        if not chunk.samples:
            return Result()
        prompt = tuple(chunk.tokens[: chunk.prompt_len])
        if prompt not in answers:
            answers[prompt] = _answer_to(prompt, tokenizer)
        answer = answers[prompt]
        position = chunk.end - chunk.prompt_len
        # An overlapped step asks for a token after the first EOS too.
        token = answer[position] if position < len(answer) else EOS
        if token == tokenizer.token_to_id(FAILURE):
            return Result(error="its logits are NaN")
        if chunk.grammar and token not in engine._candidates(chunk):
            return Result(error=f"the grammar forbids {tokenizer.id_to_token(token)!r}")
        return Result(token=token)

    SimulatedEngine._compute = compute


if __name__ == "__main__":
    _install()
    main.main()

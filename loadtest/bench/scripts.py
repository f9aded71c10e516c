"""Outputs in models' formats. Run as a module, it is a simulated worker that writes them."""

from dataclasses import dataclass
from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from engine_worker import main
from engine_worker.engines.simulated import SimulatedEngine
from engine_worker.scheduling.step import Chunk, Result
from loadtest.harness.checkpoints import REAL_MODEL

_PROSE = "The moon pulls the sea towards it, and the earth turns under the bulge. "


@dataclass(frozen=True)
class Script:
    name: str
    field: str  # of the message, where its text belongs
    tool_call_parser: str
    opening: str
    repeated: str


PLAIN = Script("Plain text", "content", "auto", "", _PROSE)
LONG_XML = Script(
    "A long argument in XML",
    "tool_calls",
    "qwen3_xml",
    "<tool_call>\n<function=note>\n<parameter=text>\n",
    _PROSE,
)
PARSED = (
    Script("A thought", "reasoning", "hermes", "<think>\n", _PROSE),
    Script("An answer beside tools", "content", "hermes", "", _PROSE),
    Script(
        "A long argument in JSON",
        "tool_calls",
        "hermes",
        '<tool_call>\n{"name": "note", "arguments": {"text": "',
        _PROSE,
    ),
    LONG_XML,
    Script(
        "Short calls in JSON",
        "tool_calls",
        "hermes",
        "",
        '<tool_call>\n{"name": "note", "arguments": {"text": "High", "count": 7}}\n</tool_call>\n',
    ),
    Script(
        "Short calls in OLMo's Python",
        "tool_calls",
        "olmo3",
        "<function_calls>",
        'note(text="High", count=7)\n',
    ),
)
# A request's seed is the index of its script here.
SCRIPTS = (PLAIN, *PARSED)


@cache
def _tokens_of(script: Script) -> tuple[list[int], list[int]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    return tokenizer.encode(script.opening).ids, tokenizer.encode(script.repeated).ids


def _compute(engine: SimulatedEngine, chunk: Chunk, salt: int) -> Result:
    if not chunk.samples:
        return Result()
    opening, repeated = _tokens_of(SCRIPTS[chunk.sampling.seed])
    index = chunk.end - chunk.prompt_len
    if index < len(opening):
        return Result(token=opening[index])
    return Result(token=repeated[(index - len(opening)) % len(repeated)])


if __name__ == "__main__":
    SimulatedEngine._compute = _compute  # type: ignore[method-assign, assignment]
    main.main()

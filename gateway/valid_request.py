"""A validated request. Whatever reaches dispatch in this form is safe to give to an engine."""

from dataclasses import dataclass, field
from typing import Literal

from tidegate.protocol.sampling import Sampling

ToolFormat = Literal["hermes", "llama3", "required"]


@dataclass(frozen=True, slots=True)
class TextOptions:
    stop: list[str]
    include_stop: bool
    skip_special_tokens: bool
    continues_prompt: bool  # rather than beginning a message, where a leading space is dropped
    tool_format: ToolFormat | None = None
    tool_names: list[str] = field(default_factory=list)
    parallel_calls: bool = True


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    stream: bool
    include_usage: bool
    token_ids: bool = False
    tokens_as_ids: bool = False
    spans: bool = False
    prompt_logprobs: int | None = None
    echo: list[str] | None = None  # each prompt's text


@dataclass(frozen=True, slots=True)
class ValidRequest:
    prompts: list[list[int]]
    n: int
    sampling: Sampling
    seeded: bool
    text: TextOptions | None  # None when nobody needs the output as text
    reply: ReplyOptions
    priority: int
    cache_salt: str
    marks: list[tuple[int, int]]
    prompt_param: str  # the fields to name when a worker refuses the prompt or the grammar
    grammar_param: str | None
    request_id: str | None
    unknown_fields: list[str]

    @property
    def prompt_scores(self) -> int:
        """How many logprobs its prompts come to."""
        if self.sampling.prompt_logprobs is None:
            return 0
        return sum(map(len, self.prompts)) * self.n * (self.sampling.prompt_logprobs + 1)

"""A request that has passed every check, in no dialect. It is safe to give to an engine."""

from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

import xxhash

from gateway.text.choice import TextOptions
from gateway.text.echoes import Transcript
from tidegate.protocol.commands import SOLE_CALLER, Caller, needed_features
from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.images import PromptImage
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.errors import ApiError

_STRIDE = 16

# Whose way a reply spells its routed experts.
ExpertForm = Literal["vllm", "sglang", "skyrl", "prime-rl"]


class Prefix(NamedTuple):
    """Gateways recognise a prompt by the hashes of its ever longer prefixes."""

    length: int
    hash: int


def prefixes_of(
    prompt: list[int], cache_salt: str, images: Sequence[PromptImage] = ()
) -> list[Prefix]:
    """Each is about an eighth longer than the last, so a long prompt has few."""
    digest = xxhash.xxh3_64(cache_salt.encode())
    prefixes = []
    start = 0
    end = _STRIDE
    while end <= len(prompt):
        digest.update(array("i", prompt[start:end]).tobytes())
        for image in images:  # whose tokens are those of any other image of its size
            if start <= image.start < end:
                digest.update(image.digest.encode())
        prefixes.append(Prefix(end, digest.intdigest()))
        start = end
        end += max(1, end // (8 * _STRIDE)) * _STRIDE
    return prefixes


def salted(prefixes: list[Prefix], salt: str) -> list[Prefix]:
    """The same prefixes, under hashes that only requests with this salt have."""
    mask = xxhash.xxh3_64_intdigest(salt.encode())
    return [Prefix(prefix.length, prefix.hash ^ mask) for prefix in prefixes]


class ScoreLimit(NamedTuple):
    """How many logprobs the gateway will hold for an unstreamed reply's output."""

    scores: int
    per_token: int

    @property
    def tokens(self) -> int:
        return self.scores // self.per_token

    def error(self, tokens: int) -> ApiError:
        message = (
            f"logprobs: {tokens} output tokens with {self.per_token} logprobs each are over the "
            f"limit of {self.scores} for an unstreamed reply (--max-output-scores); "
            "stream it, or lower n, max_tokens or the number of alternatives"
        )
        return ApiError(400, message, "logprobs")


class ExpertDemand(NamedTuple):
    """A request wants routed experts, and the gateway will hold so many ids for it."""

    shape: ExpertShape
    most_ids: int
    param: str
    form: ExpertForm | None  # None if its reply doesn't show them

    def ids_in(self, rows: int) -> int:
        return rows * self.shape.layers * self.shape.top_k

    def error(self) -> ApiError:
        message = (
            f"{self.param}: the routed experts, at {self.ids_in(1)} ids for each token of each "
            f"choice, are over the limit of {self.most_ids} (--max-routed-experts); "
            "start them later in the prompt, or lower n or max_tokens"
        )
        return ApiError(400, message, self.param)


class ThoughtLimit(NamedTuple):
    """After this many tokens of thought, the gateway writes `ending` in the model's place."""

    tokens: int
    ending: list[int]


class TurnStart(NamedTuple):
    """Where a call under an episode stands in its conversation."""

    transcript: Transcript
    kept_tokens: int  # how many of its prompt's are an earlier call's; 0 for a new trajectory


class ValidRequest(NamedTuple):
    prompts: list[list[int]]
    n: int  # choices for each prompt
    sampling: Sampling
    seeded: bool
    text: TextOptions | None  # None when nobody needs the output as text
    priority: int
    cache_salt: str
    prefixes: list[Prefix]  # of the first prompt, for routing
    # The caller's names for these, in case a worker refuses the prompt or the grammar.
    prompt_param: str
    grammar_param: str | None
    score_limit: ScoreLimit | None = None  # None when no scores will be held
    mask_limit: int | None = None  # how many ids its sampling masks may hold, unless it is streamed
    fleet: str = ""  # the name of the one that serves its model
    caller: Caller = SOLE_CALLER
    model_name: str | None = None  # as the caller wrote it
    adapter: str | None = None  # its name
    weight_version: str | None = None  # the only one that may serve it
    is_trainers: bool = False  # its caller knows an aborted choice from a whole one
    images: Sequence[tuple[PromptImage, ...]] = ()  # of each prompt, if any has some
    thought_limit: ThoughtLimit | None = None
    turn_start: TurnStart | None = None
    experts: ExpertDemand | None = None
    pooled: Sequence[PooledInput] = ()  # of each prompt, if the model embeds or classifies

    @property
    def needed_features(self) -> tuple[str, ...]:
        return needed_features(self.sampling, self.images, self.caller)

    @property
    def expert_form(self) -> ExpertForm | None:
        return self.experts.form if self.experts else None

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt) for prompt in self.prompts)

    @property
    def prompt_scores(self) -> int:
        """How many logprobs its prompts come to."""
        if self.sampling.prompt_logprobs is None:
            return 0
        return self.prompt_tokens * self.n * (self.sampling.prompt_logprobs + 1)

"""What a request tells the parser to look for."""

from dataclasses import dataclass, field
from typing import Literal

from gateway.text.formats import CallFormat, Framing, ThoughtFormat
from gateway.text.tool_schema import Schema

# Where the prompt leaves off. At the start of its turn, a model may still choose to think.
Start = Literal["turn", "thought", "after_thought", "answer"]

# The JSON types that an argument may have. Empty if its schema doesn't say.
Types = frozenset[str]
# In place of those: a grammar has the model write this argument as JSON, even if it is a string.
WRITTEN_AS_JSON: Types = frozenset({"json"})


@dataclass(frozen=True, slots=True)
class ToolOptions:
    format: CallFormat
    # By tool and then by argument. The arguments are listed only for a format that needs them.
    types: dict[str, dict[str, Types]] = field(default_factory=dict)
    parallel: bool = True  # if not, calls after the first are dropped
    # Of the tools whose `types` may not settle what an argument's text stands for.
    schemas: dict[str, Schema] = field(default_factory=dict)
    in_grammar: bool = False  # then the model makes no slips, and the parser must forgive none


@dataclass(frozen=True, slots=True)
class ParseOptions:
    thoughts: ThoughtFormat | None = None
    tools: ToolOptions | None = None
    start: Start = "turn"
    shows_reasoning: bool = True
    # The kind of grammar that the answer follows. Nothing within such an answer is a tag.
    answer_grammar: Literal["json", "text"] | None = None
    scores_answer_alone: bool = False  # if not, scores are given for every token

    @property
    def framing(self) -> Framing | None:
        """If the output is a row of messages."""
        of_calls = self.tools.format.framing if self.tools else None
        return of_calls or (self.thoughts.framing if self.thoughts else None)

"""Tells a thought at the start of a past answer from a tag that the answer only quotes.

Templates cut a past answer at a thought's tags, wherever those stand.
"""

import re

from gateway.text.chat_template import CONTINUES_HERE
from gateway.text.formats import THOUGHT_FORMATS, ThoughtFormat
from gateway.text.template_samples import Message

_MOST_TAGS = 3  # a thought's two, and one that is quoted
_BEFORE_A_QUOTED_TAG = tuple(" `'\"(")


def is_continued(turn: Message) -> bool:
    return bool(turn.get("content", "").endswith(CONTINUES_HERE))


class PastThoughts:
    def __init__(self, format: ThoughtFormat | None, *, opened_by_prompt: bool) -> None:
        # A thought that is a message of its own is never a part of a text.
        self._format = None if format and format.framing else format
        self._opened_by_prompt = opened_by_prompt
        # A template may cut at the tags of a model that thinks, even if its own model doesn't.
        formats = [*THOUGHT_FORMATS, format] if format else THOUGHT_FORMATS
        tags = {_first_tag(text) for each in formats for text in (each.open, each.close)}
        self._tag = re.compile("|".join(map(re.escape, sorted(tags))))

    def split(self, turn: Message) -> tuple[str, str]:
        """Its text as a thought that the template may drop, and the rest, which must be kept."""
        content = turn.get("content", "")
        format = self._format
        if not format or "reasoning_content" in turn or is_continued(turn):
            return "", content
        thought, close, rest = content.partition(format.close)
        if thought.lstrip().startswith(format.open):
            return thought + close, rest
        is_quoted = format.open in thought or thought.endswith(_BEFORE_A_QUOTED_TAG)
        if close and self._opened_by_prompt and not is_quoted:
            return thought + close, rest
        return "", content

    def outline(self, turn: Message) -> tuple[str, tuple[str, ...]]:
        """A stand-in for that thought, and the rest's tags, with "" first if words precede them."""
        if not self._tag.search(turn["content"]):
            return "", ()
        thought, rest = self.split(turn)
        if thought and self._format:
            open = self._format.open if self._format.open in thought else ""
            thought = f"{open}\nA thought.\n{self._format.close}"
        found = self._tag.findall(rest)
        if not found:
            return thought, ()
        tags = found[:_MOST_TAGS]
        tags += sorted(set(found) - set(tags))
        return thought, tuple(tags) if rest.lstrip().startswith(tags[0]) else ("", *tags)


def _first_tag(text: str) -> str:
    """Gemma 4's thoughts open with a tag and a word, and its template looks for the tag alone."""
    return "".join(text.partition(">")[:2])

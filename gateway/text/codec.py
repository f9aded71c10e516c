"""One model's tokenizer and chat templates, behind the calls that the rest of the gateway makes."""

from typing import Any

from tokenizers import Tokenizer

from gateway.text.chat_template import ChatTemplate, Overflow, ToolFormat
from gateway.text.detokenizer import Detokenizer, Vocabulary
from gateway.text.encoder import Encoder
from gateway.text.errors import TextError, TooLong
from gateway.text.special_tokens import SpecialTokenGuard
from tidegate.protocol.model import TokenizerFiles

__all__ = ["Codec", "Detokenizer"]

_TOOL_MARKERS = {"hermes": ("<tool_call>", "</tool_call>"), "llama3": ("<|python_tag|>",), None: ()}


class Codec:
    """Safe to share between threads. Encoding releases the GIL, so long inputs belong on one."""

    def __init__(self, files: TokenizerFiles) -> None:
        tokenizer = Tokenizer.from_str(files.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        special_ids = _register_special_tokens(tokenizer, set(files.special_tokens.values()))
        self._marks = SpecialTokenGuard(special_ids)
        self._encoder = Encoder(tokenizer, special_ids, self._marks)
        self._vocabulary = Vocabulary(tokenizer)

        templates = {
            name: ChatTemplate(source, files.special_tokens, self._marks)
            for name, source in files.chat_templates.items()
            if name in ("default", "tool_use")
        }
        self._template = templates.get("default")
        self._tool_template = templates.get("tool_use", self._template)
        support = self._tool_template.tool_support() if self._tool_template else (False, None)
        self.shows_tools: bool = support[0]
        self.tool_format: ToolFormat | None = support[1]

        self._special = frozenset(special_ids.values())
        self._special_but_tool_markers = self._special.difference(
            special_ids.get(marker) for marker in _TOOL_MARKERS[self.tool_format]
        )

    def encode(self, text: str, *, add_special_tokens: bool, limit: int | None) -> list[int]:
        """A raw prompt's ids. The text of a special token is that token."""
        return self._encoder.encode(text, add_special_tokens=add_special_tokens, limit=limit)

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        add_special_tokens: bool,
        template_kwargs: dict[str, Any],
        limit: int | None,
    ) -> list[int]:
        """A conversation's ids. Only the template can put special tokens among them."""
        template = self._tool_template if tools else self._template
        if template is None:
            raise TextError(
                "This model has no chat template. Send it a prompt on /v1/completions instead."
            )
        max_chars = None
        if limit is not None:
            # A message takes at least one token, and a template may spend time on each before it prints.
            if len(messages) > limit:
                raise TooLong(limit)
            max_chars = limit * (self._encoder.longest_token + len(self._marks.mark))
        try:
            text = template.render(
                messages,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=template_kwargs,
                max_chars=max_chars,
            )
        except Overflow:
            assert limit is not None
            raise TooLong(limit) from None
        return self._encoder.encode_marked(text, add_special_tokens=add_special_tokens, limit=limit)

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        return self._vocabulary.decode(ids, self._special if skip_special_tokens else frozenset())

    def detokenizer(
        self, prompt: list[int], *, skip_special_tokens: bool, keep_tool_markers: bool = False
    ) -> Detokenizer:
        """Turns the tokens that follow `prompt` into text. An empty prompt is the start of a text."""
        hidden = self._special_but_tool_markers if keep_tool_markers else self._special
        return self._vocabulary.detokenizer(prompt, hidden if skip_special_tokens else frozenset())

    def token_bytes(self, id: int) -> bytes:
        """Empty for an id that the tokenizer lacks, since a model's vocabulary can be padded."""
        return self._vocabulary.token_bytes(id)

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def token_piece(self, id: int) -> str:
        """The vocabulary's own spelling, such as `Ġthe`."""
        return self._vocabulary.piece(id)


def _register_special_tokens(tokenizer: Tokenizer, named: set[str]) -> dict[str, int]:
    """The special tokens' ids. One that the model's config names is special even if unflagged."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [text for text in named - added if tokenizer.token_to_id(text) is not None]
    )
    return {
        token.content: token_id
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token.special or token.content in named
    }

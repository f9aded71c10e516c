"""Anthropic's messages and their blocks, and the turns that they make."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson

from gateway.api.dialect import Json
from gateway.api.dialects.messages_reply import thought_in
from gateway.api.dialects.messages_tools import OWN_TOOLS, MessagesTool, Toolset
from gateway.api.validation.bodies import Body, bad, or_string, unsupported
from gateway.api.validation.conversation import Turn, left_out_of_result
from gateway.api.validation.item_fields import TurnsBuilder, required
from gateway.api.validation.validator import Validator
from gateway.text.template_samples import tool_call

# Claude Code begins its system prompt with a line that is meant for Anthropic's servers. It
# differs between requests, so in the prompt it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ROLES = {
    "thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
    "image": "user",
    "document": "user",
    "search_result": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}


def _as_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


class TextBlock(Body):
    type: str
    text: str | None = None


TextBlocks = Annotated[list[TextBlock], or_string(list[TextBlock], _as_blocks)]


class ImageSource(Body):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None


class InnerBlock(TextBlock):
    """Text or an image, in a document or a search result."""

    source: ImageSource | None = None


InnerBlocks = Annotated[list[InnerBlock], or_string(list[InnerBlock], _as_blocks)]


class BlockSource(ImageSource):
    """Of an image or a document. A search result's is a URL."""

    content: InnerBlocks | None = None


SourceOrUrl = Annotated[
    BlockSource, or_string(BlockSource, lambda url: {"type": "url", "url": url})
]


class SourcedBlock(TextBlock):
    source: SourceOrUrl | None = None
    title: str | None = None
    context: str | None = None


class ResultBlock(SourcedBlock):
    """Text, an image, a document, a search_result or a tool_reference."""

    content: InnerBlocks | None = None
    tool_name: str | None = None


class ChangedTool(Body):
    type: str
    name: str | None = None
    definition: MessagesTool | None = None


class ContentBlock(SourcedBlock):
    """What a result may hold, or thinking, a tool_use, a tool_result or a change of the tools."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Annotated[list[ResultBlock], or_string(list[ResultBlock], _as_blocks)] | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: ChangedTool | None = None


class MessageOutputConfig(Body):
    effort: str | None = None


class BlockMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[ContentBlock], or_string(list[ContentBlock], _as_blocks)]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: MessageOutputConfig | None = None


class BlockReader:
    """Reads one request's messages. Those that load or withdraw a tool change `tools`."""

    def __init__(self, tools: Toolset, validator: Validator) -> None:
        self._tools = tools
        self._validator = validator
        self._builder = TurnsBuilder()

    def turns(self, system: list[TextBlock], messages: list[BlockMessage]) -> list[Turn]:
        """Raises ApiError."""
        for text in _texts_of(system, "system"):
            if rest := _BILLING_LINE.sub("", text):
                self._builder.add_text("system", rest)
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        last_user = max(users, default=0)
        for index, message in enumerate(messages):
            cleared = message.clear_at == "next_user_message" and index < last_user
            self._add_message(message, f"messages[{index}]", cleared=cleared)
        return self._builder.turns()

    def _add_message(self, message: BlockMessage, param: str, *, cleared: bool) -> None:
        role = message.role
        if message.clear_at and role != "system":
            raise bad(f"{param}.clear_at", "only a system message may have it")
        self._builder.begin_turn()
        if not message.content and role != "system":
            self._builder.add_text(role, "")
        for index, block in enumerate(message.content):
            if not (cleared and block.type == "text"):
                self._add_block(role, block, f"{param}.content[{index}]")

    def _add_block(self, role: str, block: ContentBlock, param: str) -> None:
        builder = self._builder
        if _ROLES.get(block.type, role) != role:
            raise bad(param, f"{block.type} blocks belong in a message of the {_ROLES[block.type]}")
        match block.type:
            case "text" | "image" | "document" | "search_result":
                builder.add_text(role, self._text_of(block, param, in_result=False))
            case "thinking":
                thought = required(block.thinking, f"{param}.thinking")
                builder.add_thought(thought or thought_in(block.signature or "", param))
            case "redacted_thinking":
                pass  # only Anthropic can read it
            case "tool_use":
                id = required(block.id, f"{param}.id")
                name = required(block.name, f"{param}.name")
                builder.add_call(tool_call(id, name, orjson.dumps(block.input or {}).decode()))
                self._tools.load_if_deferred(name)
            case "tool_result":
                self._add_result(block, param)
            case "tool_addition":
                name = self._name_of(block.tool, f"{param}.tool")
                self._tools.load(name, f"{param}.tool")
            case "tool_removal":
                self._tools.withdraw(self._name_of(block.tool, f"{param}.tool"))
            case _:
                advice = "send text, image, thinking, tool_use or tool_result"
                raise unsupported(f"{param}.type", advice)

    def _add_result(self, result: ContentBlock, param: str) -> None:
        id = required(result.tool_use_id, f"{param}.tool_use_id")
        if result.status == "running":
            raise unsupported(f"{param}.status", "send a call's result once it has ended")
        texts = []
        for index, block in enumerate(result.content or ()):
            place = f"{param}.content[{index}]"
            if block.type == "tool_reference":
                texts.append(self._load_referred(block.tool_name, f"{place}.tool_name"))
            else:
                texts.append(self._text_of(block, place, in_result=True))
        failed = result.is_error or result.status == "failed"
        self._builder.add_result(id, "\n".join(texts), is_error=failed)

    def _load_referred(self, tool_name: str | None, param: str) -> str:
        """Returns what the model is told. The tool's server may have gone since it was found."""
        name = required(tool_name, param)
        if not self._tools.has(name):
            return f"The tool {name} is no longer available."
        self._tools.load(name, param)
        return f"The tool {name} can now be called."

    def _text_of(self, block: ContentBlock | ResultBlock, param: str, *, in_result: bool) -> str:
        if block.type not in ("document", "search_result"):
            return self._text_or_image(block, param, in_result=in_result)
        source = required(block.source, f"{param}.source")
        if block.type == "search_result":
            inner = self._inner_texts(block.content or [], param, in_result=in_result)
            texts = [source.url or "", *inner]
        else:
            texts = self._document_texts(source, f"{param}.source", in_result=in_result)
        return "\n".join(text for text in (block.title, block.context, *texts) if text)

    def _text_or_image(
        self, block: SourcedBlock | InnerBlock, param: str, *, in_result: bool
    ) -> str:
        if block.type == "text":
            return required(block.text, f"{param}.text")
        if block.type == "image":
            url = _url_of(required(block.source, f"{param}.source"), f"{param}.source")
            return self._validator.images.add(url, param, in_result=in_result)
        if in_result:
            return left_out_of_result(block.type)
        raise unsupported(f"{param}.type", "only text or an image can go here")

    def _inner_texts(
        self, blocks: Sequence[SourcedBlock | InnerBlock], param: str, *, in_result: bool
    ) -> list[str]:
        return [
            self._text_or_image(block, f"{param}.content[{index}]", in_result=in_result)
            for index, block in enumerate(blocks)
        ]

    def _document_texts(self, source: BlockSource, param: str, *, in_result: bool) -> list[str]:
        if source.type == "text":
            return [required(source.data, f"{param}.data")]
        if source.type == "content":
            blocks = required(source.content, f"{param}.content")
            return self._inner_texts(blocks, param, in_result=in_result)
        if in_result:
            return [left_out_of_result("document")]
        raise unsupported(f"{param}.type", "send the document's text")

    def _name_of(self, changed: ChangedTool | None, param: str) -> str:
        tool = required(changed, param)
        if tool.type == "tool_reference":
            return required(tool.name, f"{param}.name")
        if tool.type != "tool_definition":
            raise unsupported(f"{param}.type", OWN_TOOLS)
        definition = required(tool.definition, f"{param}.definition")
        return self._tools.define(definition, f"{param}.definition")


def _texts_of(blocks: Sequence[TextBlock], param: str) -> list[str]:
    texts = []
    for index, block in enumerate(blocks):
        if block.type != "text":
            raise unsupported(f"{param}[{index}].type", "only text can go here")
        texts.append(required(block.text, f"{param}[{index}].text"))
    return texts


def _url_of(source: ImageSource, param: str) -> str | None:
    """None for a file that is kept at Anthropic."""
    if source.type == "base64":
        media_type = required(source.media_type, f"{param}.media_type")
        return f"data:{media_type};base64,{required(source.data, f'{param}.data')}"
    return required(source.url, f"{param}.url") if source.type == "url" else None

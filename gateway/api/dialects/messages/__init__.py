"""Anthropic's /v1/messages."""

from gateway.api.dialect import Dialect
from gateway.api.dialects.messages.reply import error_body
from gateway.api.dialects.messages.request import MessagesRequest, count_tokens, parse

__all__ = ["DIALECT", "MessagesRequest", "count_tokens"]

DIALECT = Dialect(
    "/v1/messages", id_prefix="msg_", body=MessagesRequest, parse=parse, error_body=error_body
)

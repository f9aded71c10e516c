"""The tools of a request to /v1/messages, and which of them the model is shown."""

from typing import Annotated, Any

from pydantic import Field

from gateway.api.dialect import Json
from gateway.api.validation.bodies import Body, bad, unsupported
from gateway.api.validation.item_fields import function_tool, required

OWN_TOOLS = "this server runs no tools, so send tools with an input_schema and run them yourself"
# The start of the types by which Anthropic's servers search the deferred tools themselves.
_HOSTED_SEARCH = "tool_search_tool_"


class MessagesTool(Body):
    type: str | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Toolset:
    """A deferred tool is hidden until the conversation loads it. Its methods raise ApiError."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        searches = [(tool.type or "").startswith(_HOSTED_SEARCH) for tool in tools]
        # Nothing here would run that search, so the model is shown all that it could have found.
        self.has_hosted_search = any(searches)
        self._defined: dict[str, Json] = {}
        self._shown: dict[str, None] = {}  # an ordered set
        self._deferred: set[str] = set()
        for index, tool in enumerate(tools):
            if searches[index]:
                continue
            if tool.name in self._defined:
                raise bad(f"tools[{index}].name", "an earlier tool has this name")
            name = self.define(tool, f"tools[{index}]")
            if tool.defer_loading and not self.has_hosted_search:
                self._deferred.add(name)
            else:
                self._shown[name] = None

    @property
    def shown(self) -> list[Json]:
        """Loaded tools come last, so that the prompt's start stays in the cache."""
        return [self._defined[name] for name in self._shown]

    def define(self, tool: MessagesTool, param: str) -> str:
        """Returns its name."""
        if tool.type not in (None, "custom"):
            raise unsupported(f"{param}.type", OWN_TOOLS)
        name = required(tool.name, f"{param}.name")
        schema = required(tool.input_schema, f"{param}.input_schema")
        self._defined[name] = function_tool(name, tool.description, schema, tool.strict)
        return name

    def has(self, name: str) -> bool:
        return name in self._defined

    def load(self, name: str, param: str) -> None:
        if name not in self._defined:
            raise bad(param, f"the tool {name[:80]!r} is not among the tools")
        self._shown[name] = None

    def load_if_deferred(self, name: str) -> None:
        """For a tool that is called. The reference that loaded it may have been compacted away."""
        if name in self._deferred:
            self._shown[name] = None

    def withdraw(self, name: str) -> None:
        self._shown.pop(name, None)
        self._deferred.discard(name)

"""The Responses API has several kinds of tool, and a chat template knows only functions.

So each tool that the client runs is shown as a function, and its calls are translated back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.api.dialect import Json
from gateway.api.dialects.responses_body import (
    ChosenTool,
    ResponsesTool,
    ResponsesToolChoice,
    SingleTool,
)
from gateway.api.validation.bodies import bad, unsupported
from gateway.api.validation.item_fields import function_tool, required

SEARCH = "tool_search"  # both the tool's type and its function's name
CUSTOM_ARGUMENT = "input"
CLIENT_RUNS_TOOLS = (
    "this server runs no tools, so send tools of type function and run them yourself"
)

# The types of the tools that OpenAI's servers run begin with these. Some have a date at the end.
_HOSTED = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "video_read",
    "web_search",
    SEARCH,
)
_LONGEST_NAMESPACE = 256  # each of its tools repeats it


class Callee(NamedTuple):
    """A tool as its client knows it."""

    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """One request's tools. Its methods raise ApiError."""

    def __init__(self, tools: Sequence[ResponsesTool]) -> None:
        self.callees: dict[str, Callee] = {}  # by the function's name
        self.ignored: dict[str, None] = {}  # an ordered set of paths, for the header
        self._functions: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._client_searches = any(map(_is_clients_search, tools))
        self._add_all(tools, "tools", may_defer=self._client_searches)

    def load(self, tools: Sequence[ResponsesTool], param: str) -> list[str]:
        """Add those that an item of the input brings. Returns their functions' names."""
        return self._add_all(tools, param, may_defer=False)

    def functions(self) -> list[Json]:
        return [each for name, each in self._functions.items() if name not in self._deferred]

    def choice(self, choice: ResponsesToolChoice) -> str | dict[str, str]:
        match choice.type:
            case "none" | "auto" | "required":
                return choice.type
            case "allowed_tools":
                return choice.mode or "auto"
            case "function" | "custom":
                name = function_name(required(choice.name, "tool_choice.name"), choice.namespace)
                self._deferred.discard(name)
                return {"name": name}
        advice = "use none, auto, required, a function, a custom tool or allowed_tools"
        raise unsupported("tool_choice", advice)

    def allowed(self, choice: ResponsesToolChoice) -> frozenset[str] | None:
        """The names of the only functions that may be called, if the choice limits them."""
        if choice.type != "allowed_tools":
            return None
        members: dict[str | None, list[str]] = {}
        for name, callee in self.callees.items():
            members.setdefault(callee.namespace, []).append(name)
        names = []
        for index, tool in enumerate(required(choice.tools, "tool_choice.tools")):
            names += self._chosen(tool, members, f"tool_choice.tools[{index}]")
        self._deferred.difference_update(names)
        return frozenset(names)

    def _chosen(
        self, tool: ChosenTool, members: dict[str | None, list[str]], param: str
    ) -> list[str]:
        if tool.type == SEARCH and self._client_searches:
            return [SEARCH]
        if tool.type.startswith(_HOSTED):
            return []
        name = required(tool.name, f"{param}.name")
        if tool.type != "namespace":
            return [function_name(name, tool.namespace)]
        if name not in members:
            raise bad(param, f"the namespace {name[:80]!r} is not among the tools")
        names = members[name]
        members[name] = []  # so that repeating a namespace costs nothing
        return names

    def _add_all(self, tools: Sequence[ResponsesTool], param: str, may_defer: bool) -> list[str]:
        names = []
        for index, tool in enumerate(tools):
            place = f"{param}[{index}]"
            if tool.type == "namespace":
                names += self._add_namespace(tool, place, may_defer)
            elif _is_clients_search(tool):
                names.append(self._add(Callee(SEARCH, SEARCH), tool, place, may_defer=False))
            elif tool.type.startswith(_HOSTED):
                self.ignored[f"tools[].{tool.type[:80]}"] = None
            else:
                names.append(self._add(_callee(tool, None, place), tool, place, may_defer))
        return names

    def _add_namespace(self, namespace: ResponsesTool, param: str, may_defer: bool) -> list[str]:
        name = required(namespace.name, f"{param}.name")
        if len(name) > _LONGEST_NAMESPACE:
            raise bad(f"{param}.name", f"must have at most {_LONGEST_NAMESPACE} characters")
        names = []
        for index, tool in enumerate(required(namespace.tools, f"{param}.tools")):
            place = f"{param}.tools[{index}]"
            names.append(self._add(_callee(tool, name, place), tool, place, may_defer))
        # A template has no place for the namespace's own description, so its first tool has it.
        first = next((each for each in names if each not in self._deferred), None)
        if first and namespace.description:
            function = self._functions[first]["function"]
            both = filter(None, (namespace.description, function.get("description")))
            self._functions[first] = function_tool(
                first, "\n\n".join(both), function.get("parameters"), function.get("strict")
            )
        return names

    def _add(self, callee: Callee, tool: SingleTool, param: str, may_defer: bool) -> str:
        name = function_name(callee.name, callee.namespace)
        if self.callees.setdefault(name, callee) != callee:
            raise bad(param, f"the model would know this tool and another as {name[:80]!r}")
        parameters = tool.parameters
        if callee.kind == "custom":
            parameters = self._one_string(tool)
        self._functions[name] = function_tool(name, tool.description, parameters, tool.strict)
        if may_defer and tool.defer_loading:
            self._deferred.add(name)
        else:
            self._deferred.discard(name)
        return name

    def _one_string(self, tool: SingleTool) -> Json:
        description = "The tool's whole input, as plain text."
        if tool.format and tool.format.definition:
            self.ignored["tools[].format"] = None  # it is shown, but not enforced
            syntax = "regular expression" if tool.format.syntax == "regex" else "Lark grammar"
            description += f" It must match this {syntax}:\n{tool.format.definition}"
        return {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": description}},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }


def _is_clients_search(tool: ResponsesTool) -> bool:
    return tool.type == SEARCH and tool.execution == "client"


def _callee(tool: SingleTool, namespace: str | None, param: str) -> Callee:
    if tool.type not in ("function", "custom"):
        raise unsupported(f"{param}.type", CLIENT_RUNS_TOOLS)
    return Callee(tool.type, required(tool.name, f"{param}.name"), namespace)


def echo_tools(tools: Sequence[ResponsesTool]) -> list[Json]:
    """Without the hosted ones, which the model never saw, and which may hold credentials."""
    return [
        _echo_tool(tool)
        for tool in tools
        if _is_clients_search(tool) or not tool.type.startswith(_HOSTED)
    ]


def _echo_tool(tool: SingleTool) -> Json:
    declared = vars(tool)
    echo = {name: value for name, value in declared.items() if value is not None}
    if tool.format:
        echo["format"] = tool.format.model_dump(exclude_none=True)
    if "tools" in echo:
        echo["tools"] = [_echo_tool(each) for each in echo["tools"]]
    # The SDK's types need these.
    if tool.type == "namespace":
        return {"description": ""} | echo
    if tool.type == "function":
        return {"parameters": None, "strict": False} | echo
    return echo


def echo_choice(choice: ResponsesToolChoice) -> str | Json:
    if choice.type == "allowed_tools":
        tools = [_named(tool) for tool in choice.tools or ()]
        return {"type": "allowed_tools", "mode": choice.mode or "auto", "tools": tools}
    return _named(choice) if choice.type in ("function", "custom") else choice.type


def _named(tool: ChosenTool | ResponsesToolChoice) -> Json:
    fields = {"type": tool.type, "name": tool.name, "namespace": tool.namespace}
    return {name: value for name, value in fields.items() if value}

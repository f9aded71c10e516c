"""How a chat template is told whether to think, and how hard."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from gateway.text.template_samples import QUESTION, TOOL, Render, Variables

_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# For a template that prints whatever word it is given. gpt-oss was trained on these.
_USUAL_EFFORTS = ("low", "medium", "high")
_UNKNOWN_EFFORT = "unheard_of"

# The variable by which a template turns thinking on and off.
Switch = Literal["enable_thinking", "thinking", "reasoning_effort"]


@dataclass(frozen=True, slots=True)
class ThinkingControls:
    switch: Switch | None = None
    effort_variable: str = "reasoning_effort"
    efforts: tuple[str, ...] = ()  # those above "none" that the template has, the lowest first

    def variables(self, thinking: bool | None, effort: str | None) -> Variables:
        """Without `thinking`, an effort of "none" turns it off, and any other turns it on."""
        if thinking is None and not effort:
            return {}
        if thinking is None:
            thinking = effort != "none"
        variables: Variables = {"enable_thinking": thinking}
        if self.switch == "reasoning_effort":
            if not thinking:
                return variables | {"reasoning_effort": "none"}
            effort = effort or "high"
        elif self.switch:
            variables[self.switch] = thinking
            if effort == "none":
                effort = None  # the switch has said it, and some templates refuse the word
        if effort:
            variables[self.effort_variable] = self._nearest(effort)
        return variables

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. A word off the scale is the template's to judge."""
        if effort not in _SCALE or not self.efforts:
            return effort
        place = _SCALE.index(effort)
        return min(reversed(self.efforts), key=lambda own: abs(_SCALE.index(own) - place))


def find_thinking_controls(render: Render, quoted_words: Collection[str]) -> ThinkingControls:
    """`quoted_words` are those that the template's source has in quotes."""

    def prompt_with(variables: Variables) -> str:
        return render([QUESTION], [TOOL], True, variables)

    controls = ThinkingControls(_find_switch(prompt_with))
    if _UNKNOWN_EFFORT in prompt_with({"reasoning_strength": _UNKNOWN_EFFORT}):
        controls = replace(controls, effort_variable="reasoning_strength")
    efforts = _find_efforts(lambda word: prompt_with(controls.variables(True, word)), quoted_words)
    return replace(controls, efforts=efforts)


def _find_efforts(prompt_at: Callable[[str], str], quoted: Collection[str]) -> tuple[str, ...]:
    with_unknown = prompt_at(_UNKNOWN_EFFORT)
    if _UNKNOWN_EFFORT in with_unknown.lower():
        return tuple(each for each in _SCALE[1:] if each in _USUAL_EFFORTS or each in quoted)
    prompts = {each: prompt_at(each) for each in _SCALE[1:] if each in quoted}
    # Some take their default for a word that they don't know. Unless they name that default too,
    # nothing says how near it is.
    if with_unknown and with_unknown not in prompts.values():
        return ()
    return tuple(each for each, prompt in prompts.items() if prompt)


def _find_switch(prompt_with: Callable[[Variables], str]) -> Switch | None:
    flags: tuple[Switch, ...] = ("enable_thinking", "thinking")
    for flag in flags:
        if prompt_with({flag: True}) != prompt_with({flag: False}):
            return flag
    # Some templates take any word for an effort, and "none" means nothing to their models.
    if prompt_with({"reasoning_effort": _UNKNOWN_EFFORT}):
        return None
    knows_both = all(prompt_with({"reasoning_effort": effort}) for effort in ("none", "high"))
    return "reasoning_effort" if knows_both else None

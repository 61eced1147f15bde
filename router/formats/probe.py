"""Learns what a template can do, by rendering small conversations and seeing what comes out.

Each question lists its possible answers, the commonest first. The first answer under which no
marked word goes missing is kept, and the next question builds on it.
"""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from cluster.errors import ModelError, RequestError
from router.formats.parser.dialect import MARKER
from router.formats.template import REASONING_BLOCK, REASONING_PART, ChatTemplate
from router.formats.turns import Abilities, SystemPlace
from router.types.conversation import Conversation, Message, Tool, ToolCall

_SCHEMA = {
    "type": "object",
    "properties": {"zqkey": {"type": "string", "description": "A key."}},
    "required": ["zqkey"],
}
_TOOL = Tool("zqtool", "zqpurpose", _SCHEMA)

_DOCUMENT = {"title": "zqtitle", "text": "zqtext"}

_SYSTEM = Message("system", "zqsystem")
_USER = Message("user", "zquser")
_ANSWER = Message("assistant", "zqanswer")
_CALL = Message("assistant", tool_calls=(ToolCall("zqcall001", "zqtool", '{"zqkey": "zqvalue"}'),))
_RESULT = Message("tool", "zqresult", "zqtool", tool_call_id="zqcall001")
_SECOND_CALL = ToolCall("zqcall002", "zqtool", '{"zqkey": "zqother"}')
_SECOND_RESULT = Message("tool", "zqsecond", "zqtool", tool_call_id="zqcall002")

# What arguments and content look like when a template was handed the wrong form.
_GARBLED = re.compile(
    r"""'zqkey': 'zqvalue'|\\"zqvalue\\"|["']type["']: ["']text["']|["']blocks["']:"""
)

_REASONING_KEYS = (
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
    REASONING_PART,
    REASONING_BLOCK,
)
_THINKING_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "on", "off"),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
)


@dataclass(slots=True)
class _Trial:
    template: ChatTemplate
    tools: tuple[Tool, ...] = ()
    refusal: str = ""  # The first that the template gave.

    def prompt(self, *messages: Message, **options: Any) -> str:
        """What the template writes, or nothing if it refuses."""
        try:
            conversation = Conversation(messages, self.tools, thinking=True, **options)
            return self.template.write(deepcopy(conversation))
        except RequestError as error:
            self.refusal = self.refusal or " ".join(str(error.__cause__).split())
            return ""

    def shows(self, words: str, *messages: Message) -> bool:
        prompt = self.prompt(*messages)
        if _GARBLED.search(prompt):
            return False
        if prompt.count("None") > self.offering().prompt(_USER).count("None"):
            return False
        return all(word in prompt for word in words.split())

    def offering(self, *tools: Tool) -> "_Trial":
        return _Trial(self.template, tools)

    def adopt(self, **shapes: Any) -> None:
        self.template = replace(self.template, shapes=replace(self.template.shapes, **shapes))

    def settle(self, answers: Iterable[Mapping[str, Any]], words: str, *messages: Message) -> bool:
        """Adopts the first of the answers that shows the words, if any does."""
        before = self.template
        for answer in answers:
            self.adopt(**answer)
            if self.shows(words, *messages):
                return True
            self.template = before
        return False


def probe(template: ChatTemplate) -> tuple[ChatTemplate, Abilities]:
    """The template with the shapes that it reads, and what it can write by itself."""
    trial = _Trial(template)
    _learn_chat(trial)
    history = _keeps_history(trial)
    tools = _learn_tools(trial)
    calls = _learn_calls(trial)
    # A plain template prints any role that it is given, though its model has never seen it.
    results = (tools or calls) and _learn_results(trial, _CALL if calls else _ANSWER)
    ending = (_CALL, _RESULT) if calls and results else (_ANSWER,)
    abilities = Abilities(
        history=history,
        system=_system_place(trial, ending),
        documents="zqtext" in trial.offering().prompt(_USER, documents=(_DOCUMENT,)),
        tools=tools,
        calls=calls,
        results=results,
    )
    _learn_reasoning(trial, abilities)
    if calls:
        abilities = _learn_call_turns(trial, abilities)
    return trial.template, abilities


def _learn_chat(trial: _Trial) -> None:
    answers = [
        {"content": content, "text_key": key, "no_tools": no_tools}
        for no_tools in ("none", "empty list")
        for content, key in (("string", "text"), ("parts", "text"), ("parts", "content"))
    ]
    if not trial.settle(answers, "zquser", _USER):
        cause = trial.refusal or "it leaves the message out"
        raise ModelError(f"it cannot write a user's message ({cause})")
    demands: list[dict[str, Any]] = [{}, {"always_reasoning": True}]
    demands += {"content": "parts"}, {"content": "parts, but the assistant's"}
    trial.settle(demands, "zqanswer", _USER, _ANSWER, _USER)


def _keeps_history(trial: _Trial) -> bool:
    """A template that refuses a second turn says so itself. This finds one that drops turns."""
    prompt = trial.prompt(Message("user", "zqearlier"), _ANSWER, _USER)
    return not prompt or all(word in prompt for word in ("zqearlier", "zqanswer", "zquser"))


def _learn_tools(trial: _Trial) -> bool:
    """If the template takes tools, the later questions are asked with one on offer."""
    trial.tools = (_TOOL,)
    if not trial.settle([{"tools": "variable"}, {"tools": "on a message"}], "zqkey", _USER):
        trial.tools = ()
        return False
    bare = trial.offering(Tool("zqbare"), Tool("zqempty", "Empty.", {"type": "object"}))
    trial.adopt(complete_tools=not bare.shows("zqbare zqempty", _USER))
    return True


def _learn_calls(trial: _Trial) -> bool:
    forms = [
        {"calls": form, "silent_call": content}
        for form in ("object", "string")
        for content in ("", None)
    ]
    if trial.settle(forms, "zqvalue", _USER, _CALL, _RESULT):
        # Some write an empty message for an empty string, which their model never does.
        before, markers = trial.template, len(MARKER.findall(trial.prompt(_USER, _CALL, _RESULT)))
        if trial.settle([{"silent_call": None}], "zqvalue", _USER, _CALL, _RESULT):
            is_shorter = len(MARKER.findall(trial.prompt(_USER, _CALL, _RESULT))) < markers
            trial.template = trial.template if is_shorter else before
        return True
    # Any template shows the arguments of a call that is written as a turn. Few show its name.
    call = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], name="zqcalled"),))
    return bool(trial.tools) and trial.settle([{"calls": "metadata"}], "zqcalled", _USER, call)


def _learn_results(trial: _Trial, asking: Message) -> bool:
    roles = ["tool", "ipython", "observation", "function"]
    if trial.template.shapes.calls == "metadata":
        roles.insert(0, "observation")
    if not trial.settle([{"result_role": r} for r in roles], "zqresult", _USER, asking, _RESULT):
        return False
    named = trial.prompt(_USER, asking, replace(_RESULT, name="zqname"))
    nameless = trial.prompt(_USER, asking, replace(_RESULT, name=None))
    holes = (named.replace("zqname", filler) for filler in ("", "None"))
    trial.adopt(named_results=not nameless or ("zqname" in named and nameless in holes))
    return True


def _system_place(trial: _Trial, ending: tuple[Message, ...]) -> SystemPlace:
    if not all(t.shows("zqsystem zquser", _SYSTEM, _USER) for t in (trial, trial.offering())):
        return "nowhere"
    # Mistral's write it inside the last turn, and so lose it all through a tool loop.
    if trial.shows("zquser", _USER, *ending) and not trial.shows(
        "zqsystem", _SYSTEM, _USER, *ending
    ):
        return "first, if the user is last"
    return "anywhere" if _keeps_later_systems(trial, ending) else "first"


def _keeps_later_systems(trial: _Trial, ending: tuple[Message, ...]) -> bool:
    """Many templates move them to the front, which changes the prompt's start with each one."""
    earlier = (_SYSTEM, Message("system", "zqmore"), _USER, *ending)
    later = Message("system", "zqlater")
    for chat in (*earlier, later), (*earlier, later, _ANSWER, _USER, _ANSWER, later, _USER):
        start, found, _ = trial.prompt(*chat).partition("zqlater")
        words = ("zqsystem", "zqmore", "zquser", ending[-1].content)
        if not (found and all(word in start for word in words)):
            return False
    return True


def _learn_reasoning(trial: _Trial, abilities: Abilities) -> None:
    for name, on, off in _THINKING_SWITCHES:
        prompts = {trial.prompt(_USER, template_kwargs={name: value}) for value in (on, off)}
        if len(prompts) == 2:
            trial.adopt(thinking={True: {name: on}, False: {name: off}})
            break

    # Templates drop the reasoning of finished turns, so one that awaits a result is tried first.
    keys = [{"reasoning_key": key} for key in _REASONING_KEYS]
    calling = replace(_CALL, reasoning="zqthought")
    if not (abilities.calls and trial.settle(keys, "zqthought", _USER, calling, _RESULT)):
        trial.settle(keys, "zqthought", _USER, replace(_ANSWER, reasoning="zqthought"))


def _learn_call_turns(trial: _Trial, abilities: Abilities) -> Abilities:
    both = replace(_CALL, tool_calls=(*_CALL.tool_calls, _SECOND_CALL))
    words = "zqvalue zqother" + " zqresult zqsecond" * abilities.results
    if not trial.shows(words, _USER, both, _RESULT, _SECOND_RESULT):
        abilities = replace(abilities, parallel_calls=False)

    talking = replace(_CALL, content="zqaside")
    if not trial.shows("zqaside zqvalue", _USER, talking, _RESULT, _ANSWER, _USER):
        apart = trial.shows("zqanswer", _USER, _ANSWER, _CALL, _RESULT, _ANSWER, _USER)
        abilities = replace(abilities, text_with_calls="never", one_answer=not apart)
    elif not trial.shows("zqaside", _USER, replace(talking, reasoning="zqthought"), _RESULT):
        abilities = replace(abilities, text_with_calls="without reasoning")

    long_id = "call_0123456789abcdef"
    call = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], id=long_id),))
    if not trial.shows("zqvalue", _USER, call, replace(_RESULT, tool_call_id=long_id)):
        abilities = replace(abilities, ids="nine characters")
    renamed = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], name="zqcalled"),))
    turn = trial.prompt(_USER, renamed, _RESULT).partition("zqvalue")[0]
    # Then the name must be in the id.
    if abilities.ids == "any" and "zqcall001" in turn and "zqcalled" not in turn:
        abilities = replace(abilities, ids="numbered")
    return abilities

"""Learns what a template can do, by rendering small conversations and seeing what comes out.

Each question lists its possible answers, the commonest first. The first answer under which no
marked word goes missing is kept, and the next question builds on it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from cluster.errors import ModelError, RequestError
from router.conversation import Conversation, Message, Tool, ToolCall
from router.formats.template import ChatTemplate
from router.formats.turns import Abilities, arranged

_SCHEMA = {
    "type": "object",
    "properties": {"zqkey": {"type": "string", "description": "A key."}},
    "required": ["zqkey"],
}
_TOOL = Tool("zqtool", "zqpurpose", _SCHEMA)

_SYSTEM = Message("system", "zqsystem")
_USER = Message("user", "zquser")
_ANSWER = Message("assistant", "zqanswer")
_CALL = Message("assistant", tool_calls=(ToolCall("zqcall001", "zqtool", '{"zqkey": "zqvalue"}'),))
_RESULT = Message("tool", "zqresult", "zqtool", tool_call_id="zqcall001")
_SECOND_CALL = ToolCall("zqcall002", "zqtool", '{"zqkey": "zqother"}')
_SECOND_RESULT = Message("tool", "zqsecond", "zqtool", tool_call_id="zqcall002")

# What arguments look like when a template was handed the wrong form.
_GARBLED = ("'zqkey': 'zqvalue'", r"\"zqvalue\"")

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_THINKING_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "on", "off"),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
)


@dataclass(slots=True)
class _Probe:
    template: ChatTemplate
    refusal: str = ""

    def prompt(self, *messages: Message, tools: Iterable[Tool] = (), **options: Any) -> str:
        """What the template writes, or nothing if it refuses."""
        conversation = Conversation(arranged(messages, Abilities()), tuple(tools), **options)
        try:
            return self.template.write(conversation)
        except RequestError as error:
            self.refusal = " ".join(str(error.__cause__).split())
            return ""

    def shows(self, words: str, *messages: Message, tools: Iterable[Tool] = ()) -> bool:
        prompt = self.prompt(*messages, tools=tools)
        # Python's spelling of a content part, or of nothing, is no way to show a word.
        if "'text': 'zq" in prompt or any(garbled in prompt for garbled in _GARBLED):
            return False
        if prompt.count("None") > self.prompt(_USER).count("None"):
            return False
        return all(word in prompt for word in words.split())

    def adopt(self, **shapes: Any) -> None:
        self.template = replace(self.template, shapes=replace(self.template.shapes, **shapes))

    def settle(
        self,
        answers: Iterable[dict[str, Any]],
        words: str,
        *messages: Message,
        tools: Iterable[Tool] = (),
    ) -> bool:
        """Adopts the first of the answers that shows the words, if any does."""
        before = self.template
        for answer in answers:
            self.adopt(**answer)
            if self.shows(words, *messages, tools=tools):
                return True
            self.template = before
        return False


def probe(template: ChatTemplate) -> tuple[ChatTemplate, Abilities]:
    """The template with the shapes that it reads, and what it can write by itself."""
    trial = _Probe(template)
    _learn_chat(trial)
    abilities = _learn_tools(trial)
    tools = [_TOOL] if abilities.tools else []
    _learn_reasoning(trial, abilities)
    if abilities.calls:
        abilities = _learn_call_turns(trial, abilities)

    later = (_ANSWER, Message("system", "zqlater"), Message("user", "zqagain"))
    if not all(trial.shows("zqsystem zquser", _SYSTEM, _USER, tools=some) for some in ([], tools)):
        abilities = replace(abilities, system="nowhere")
    elif not trial.shows(
        "zqsystem zqmore zqlater", _SYSTEM, Message("system", "zqmore"), _USER, *later
    ):
        abilities = replace(abilities, system="first")
    return trial.template, abilities


def _learn_chat(trial: _Probe) -> None:
    answers = [
        {"content": content, "no_tools": no_tools}
        for no_tools in ("none", "empty list")
        for content in ("string", "parts")
    ]
    if not trial.settle(answers, "zquser", _USER):
        cause = trial.refusal or "it leaves the message out"
        raise ModelError(f"it cannot write a user's message ({cause})")
    strict = {"reasoning_key": _REASONING_KEYS[0], "always_reasoning": True}
    trial.settle([{}, strict, {"content": "parts"}], "zqanswer", _USER, _ANSWER, _USER)


def _learn_tools(trial: _Probe) -> Abilities:
    places = [{"tools": "variable"}, {"tools": "on a message"}]
    tools = trial.settle(places, "zqtool zqkey", _USER, tools=[_TOOL])
    bare = [Tool("zqbare"), Tool("zqempty", "Empty.", {"type": "object"})]
    if tools and not trial.shows("zqbare zqempty", _USER, tools=bare):
        trial.adopt(complete_tools=True)

    offered = [_TOOL] if tools else []
    forms = [
        {"calls": form, "silent_call": content}
        for form in ("object", "string", "metadata")
        for content in ("", None)
    ]
    # A call that was written as a turn shows its arguments anywhere, so the name must show too.
    unlisted = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], name="zqcalled"),))
    calls = trial.settle(forms, "zqcalled zqvalue", _USER, unlisted, _RESULT, tools=offered)

    # A plain template prints any role that it is given, though its model has never seen it.
    roles = ["tool", "ipython", "observation", "function"] if tools or calls else []
    if trial.template.shapes.calls == "metadata":
        roles.insert(0, "observation")
    asking = _CALL if calls else _ANSWER
    answers = [{"result_role": role} for role in roles]
    results = trial.settle(answers, "zqresult", _USER, asking, _RESULT, tools=offered)
    if results:
        named = trial.prompt(_USER, asking, replace(_RESULT, name="zqname"), tools=offered)
        nameless = trial.prompt(_USER, asking, replace(_RESULT, name=None), tools=offered)
        holes = (named.replace("zqname", filler) for filler in ("", "None"))
        trial.adopt(named_results=not nameless or ("zqname" in named and nameless in holes))
    return Abilities(tools=tools, calls=calls, results=results)


def _learn_reasoning(trial: _Probe, abilities: Abilities) -> None:
    # Templates drop the reasoning of finished turns, so a turn that awaits a result is tried too.
    keys = [{"reasoning_key": key} for key in _REASONING_KEYS]
    calling = replace(_CALL, reasoning="zqthought")
    tools = [_TOOL] if abilities.tools else []
    if not (
        abilities.calls and trial.settle(keys, "zqthought", _USER, calling, _RESULT, tools=tools)
    ):
        trial.settle(keys, "zqthought", _USER, replace(_ANSWER, reasoning="zqthought"))

    for name, on, off in _THINKING_SWITCHES:
        prompts = {trial.prompt(_USER, template_kwargs={name: value}) for value in (on, off)}
        if len(prompts) == 2:
            trial.adopt(thinking={True: {name: on}, False: {name: off}})
            return


def _learn_call_turns(trial: _Probe, abilities: Abilities) -> Abilities:
    tools = [_TOOL] if abilities.tools else []

    def shows(words: str, call: Message, *results: Message) -> bool:
        return trial.shows(words, _USER, call, *(results or [_RESULT]), tools=tools)

    both = replace(_CALL, tool_calls=(*_CALL.tool_calls, _SECOND_CALL))
    words = "zqvalue zqother" + " zqresult zqsecond" * abilities.results
    if not shows(words, both, _RESULT, _SECOND_RESULT):
        abilities = replace(abilities, parallel_calls=False)

    talking = replace(_CALL, content="zqanswer")
    if not shows("zqanswer zqvalue", talking):
        abilities = replace(abilities, text_with_calls="never")
    elif not shows("zqanswer zqvalue", replace(talking, reasoning="zqthought")):
        abilities = replace(abilities, text_with_calls="without reasoning")

    long_id = "call_0123456789abcdef"
    call = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], id=long_id),))
    if not shows("zqvalue", call, replace(_RESULT, tool_call_id=long_id)):
        abilities = replace(abilities, ids="nine characters")
    return abilities

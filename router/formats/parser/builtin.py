"""The named dialects, for `tool_parser` and for templates that write no calls.

They also hold what a template cannot show: the other ways in which its model writes a call.
Signs are tested from the top down, and a prompt teaches a dialect's first form.
"""

from router.formats.parser.dialect import (
    GEMMA,
    PYTHON,
    Dialect,
    Form,
    Headers,
    JsonCall,
    LiteralCall,
    NamedJson,
    TaggedCall,
    Thinking,
)

_CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")
_DEEPSEEK_ENDS = ("<｜end▁of▁sentence｜>",)
_GLM_ENDS = ("<|user|>", "<|observation|>", "<|endoftext|>")

_HARMONY_CALL = NamedJson(
    tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for content_type in (" <|constrain|>json", " json", " code", "")
    )
)


def _deepseek_section(body: NamedJson, lead: str = "", tail: str = "", separator: str = "") -> Form:
    return Form(
        body,
        open=f"<｜tool▁call▁begin｜>{lead}",
        close=f"{tail}<｜tool▁call▁end｜>",
        section_open="<｜tool▁calls▁begin｜>",
        separator=separator,
        section_close="<｜tool▁calls▁end｜>",
    )


def _dsml_section(tag: str) -> Form:
    body = TaggedCall(
        name_close='">',
        key_open='<｜DSML｜parameter name="',
        value_open='" string="true">',
        json_open='" string="false">',
        value_close="</｜DSML｜parameter>",
        end="</｜DSML｜invoke>",
    )
    return Form(
        body,
        open='<｜DSML｜invoke name="',
        section_open=f"<｜DSML｜{tag}>\n",
        separator="\n",
        section_close=f"\n</｜DSML｜{tag}>",
    )


def _function_tags(tag: str, padding: str) -> Form:
    body = TaggedCall(">", "<parameter=", ">", "</parameter>", "</function>", padding)
    return Form(body, f"<{tag}>\n<function=", f"\n</{tag}>", separator="\n")


def _python_list(before: str = "", after: str = "") -> Form:
    return Form(
        LiteralCall(PYTHON),
        section_open=f"{before}[",
        separator=", ",
        section_close=f"]{after}",
        leading=not before,
        marked=bool(before),
    )


BUILTIN = (
    Dialect(
        "harmony",
        tuple(
            Form(_HARMONY_CALL, f"{channel} to=functions.", leading=True)
            for channel in ("<|channel|>commentary", "<|channel|>analysis", "")
        ),
        ends_of_turn=("<|return|>", "<|call|>"),
        signs=(("<|channel|>",),),
        thinking=(Thinking("<|channel|>analysis<|message|>", "<|end|>"),),
        headers=Headers(
            answer=tuple(
                f"<|channel|>{channel}{content_type}<|message|>"
                for channel in ("final", "commentary")
                for content_type in ("", " <|constrain|>json", " json")
            ),
            next=("<|end|><|start|>assistant", "<|start|>assistant", "<|end|>"),
            required=True,
            after_thinking="<|start|>assistant",
        ),
        one_call=True,
    ),
    Dialect(
        "kimi-k2",
        (
            Form(
                NamedJson(("<|tool_call_argument_begin|>",), ":", "[0-9]{1,6}", id_required=True),
                open="<|tool_call_begin|>functions.",
                close="<|tool_call_end|>",
                section_open="<|tool_calls_section_begin|>",
                section_close="<|tool_calls_section_end|>",
            ),
        ),
        ends_of_turn=("<|im_end|>",),
        signs=(("<|tool_calls_section_begin|>",), ("<|im_system|>tool_declare",)),
        id_format="functions.{name}:{number}",
    ),
    Dialect(
        "gemma4",
        (Form(LiteralCall(GEMMA, "{", ":", "}"), "<|tool_call>call:", "<tool_call|>"),),
        ends_of_turn=("<turn|>", "<|tool_response>", "<eos>"),
        signs=(("<|tool_call>call:",),),
        thinking=(Thinking("<|channel>thought", "<channel|>"),),
    ),
    Dialect(
        "deepseek-v3.2",
        (_dsml_section("function_calls"), _dsml_section("tool_calls")),
        ends_of_turn=_DEEPSEEK_ENDS,
        signs=(("｜DSML｜",),),
        other_markers=("｜DSML｜",),
    ),
    Dialect(
        "minimax-m2",
        (
            Form(
                TaggedCall('">', '<parameter name="', '">', "</parameter>", "</invoke>"),
                open='<invoke name="',
                section_open="<minimax:tool_call>\n",
                separator="\n",
                section_close="\n</minimax:tool_call>",
            ),
        ),
        ends_of_turn=("[e~[",),
        signs=(("<minimax:tool_call>",),),
    ),
    Dialect(
        "seed-oss",
        (_function_tags("seed:tool_call", padding=""),),
        ends_of_turn=("<seed:eos>",),
        signs=(("<seed:tool_call>",),),
        thinking=(Thinking("<seed:think>", "</seed:think>"),),
    ),
    Dialect(
        "glm4.5",
        (
            Form(
                TaggedCall(
                    "", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "</tool_call>"
                ),
                open="<tool_call>",
                separator="\n",
            ),
        ),
        ends_of_turn=_GLM_ENDS,
        signs=(("<arg_key>",),),
    ),
    Dialect(
        "qwen3-xml",
        (_function_tags("tool_call", padding="\n"),),
        ends_of_turn=_CHATML_ENDS,
        signs=(("<function=", "<parameter="),),
    ),
    Dialect(
        "hermes",
        (
            # An array in one tag is what SmolLM2 was trained on.
            Form(
                JsonCall(),
                section_open="<tool_call>[",
                separator=", ",
                section_close="]</tool_call>",
            ),
            Form(JsonCall(), "<tool_call>\n", "\n</tool_call>", separator="\n"),
        ),
        ends_of_turn=_CHATML_ENDS,
        signs=(("<tool_call>",),),
        aliases=("qwen",),
    ),
    Dialect(
        "mistral",
        (
            Form(JsonCall(), section_open="[TOOL_CALLS][", separator=", ", section_close="]"),
            Form(NamedJson(("[ARGS]", ""), "[CALL_ID]", "[A-Za-z0-9]{9}"), "[TOOL_CALLS]"),
        ),
        ends_of_turn=("</s>",),
        signs=(("[TOOL_CALLS]",),),
        thinking=(Thinking("[THINK]", "[/THINK]"), Thinking("<think>", "</think>")),
        id_format="{random}",
        id_random_length=9,
    ),
    Dialect(
        "deepseek-r1",
        (_deepseek_section(NamedJson(("\n```json\n",)), "function<｜tool▁sep｜>", "\n```", "\n"),),
        ends_of_turn=_DEEPSEEK_ENDS,
        signs=(("<｜tool▁sep｜>", "```json"),),
    ),
    Dialect(
        "deepseek-v3.1",
        (_deepseek_section(NamedJson(("<｜tool▁sep｜>",))),),
        ends_of_turn=_DEEPSEEK_ENDS,
        signs=(("<｜tool▁sep｜>",),),
    ),
    Dialect(
        "deepseek-v3",
        (Form(JsonCall("parameters"), "```json\n", "\n```", separator="\n", marked=False),),
        ends_of_turn=_DEEPSEEK_ENDS,
        signs=(("<｜Assistant｜>", "dictionary of argument name"),),
    ),
    Dialect(
        "glm4",
        (Form(NamedJson(("\n",)), leading=True, marked=False),),
        ends_of_turn=_GLM_ENDS,
        signs=(("[gMASK]<sop>",),),
        headers=Headers(answer=("\n",), next=("<|assistant|>",)),
    ),
    Dialect(
        "functionary-v1",
        (Form(NamedJson((":\n",)), "<|START_OF_FUNCTION_CALL|>", "<|END_OF_FUNCTION_CALL|>"),),
        ends_of_turn=("<|END_OF_ASSISTANT|>", "<|END_OF_FUNCTION_CALL|>"),
        signs=(("<|START_OF_FUNCTION_CALL|>",),),
        one_call=True,
    ),
    Dialect(
        "functionary-v2",
        (Form(NamedJson(("\n<|content|>",)), leading=True, marked=False),),
        ends_of_turn=("<|stop|>",),
        signs=(("<|recipient|>",),),
        headers=Headers(answer=("all\n<|content|>",), next=("\n<|from|>assistant\n<|recipient|>",)),
    ),
    Dialect(
        "pythonic",
        (
            _python_list(),
            _python_list("<|python_start|>", "<|python_end|>"),
            _python_list("<|python_tag|>"),
        ),
        ends_of_turn=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
        signs=(("[func_name1(",),),
    ),
    Dialect(
        "lfm2",
        (_python_list("<|tool_call_start|>", "<|tool_call_end|>"),),
        ends_of_turn=("<|im_end|>",),
        signs=(("<|tool_call_start|>",), ("List of tools: ", "<|im_start|>")),
    ),
    Dialect(
        "llama3",
        (
            Form(JsonCall("parameters"), separator="; ", leading=True, marked=False),
            Form(JsonCall("parameters"), section_open="<|python_tag|>", separator="; "),
        ),
        ends_of_turn=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        signs=(("dictionary of argument name",),),
        one_call=True,
    ),
    Dialect(
        "chatml-function-calling",
        (Form(NamedJson((":\n",)), "functions.", separator="\n", leading=True, marked=False),),
        ends_of_turn=("<|im_end|>",),
        signs=(("functions.<function_name>:",),),
        headers=Headers(answer=("message:\n",)),
    ),
    Dialect(
        "functionary",
        (
            Form(NamedJson((":\n",)), " to=functions.", leading=True, marked=False),
            Form(NamedJson((":\n",)), "\nassistant to=functions.", marked=False),
        ),
        ends_of_turn=("</s>",),
        signs=(("assistant to=functions.",),),
        headers=Headers(answer=(":\n",)),
        one_call=True,
    ),
)

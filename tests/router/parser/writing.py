"""Calls as each family's template writes them, spelled out apart from the dialects' own data."""

import json


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return _json(value)


def _python(value):
    return _json(value) if isinstance(value, str) and value.isprintable() else repr(value)


def _pairs(pattern):
    return lambda arguments: "".join(
        pattern.format(key, _raw(value), _json(isinstance(value, str)))
        for key, value in arguments.items()
    )


# Before all calls, one call, between calls, after all calls, and how arguments are written.
_SPELLINGS = {
    "hermes": (
        "", '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>', "\n", "", _json,
    ),
    "qwen3-xml": (
        "", "<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>", "\n", "",
        _pairs("<parameter={}>\n{}\n</parameter>\n"),
    ),
    "seed-oss": (
        "", "<seed:tool_call>\n<function=NAME>\nARGS</function>\n</seed:tool_call>", "\n", "",
        _pairs("<parameter={}>{}</parameter>\n"),
    ),
    "glm4.5": (
        "", "<tool_call>NAME\nARGS</tool_call>", "\n", "",
        _pairs("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
    ),
    "minimax-m2": (
        "<minimax:tool_call>\n", '<invoke name="NAME">\nARGS</invoke>\n', "",
        "</minimax:tool_call>", _pairs('<parameter name="{}">{}</parameter>\n'),
    ),
    "deepseek-v3.2": (
        "<｜DSML｜function_calls>\n", '<｜DSML｜invoke name="NAME">\nARGS</｜DSML｜invoke>\n', "",
        "</｜DSML｜function_calls>",
        _pairs('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n'),
    ),
    "gemma4": ("", "<|tool_call>call:NAMEARGS<tool_call|>", "", "", _gemma),
    "pythonic": (
        "[", "NAME(ARGS)", ", ", "]",
        lambda arguments: ", ".join(f"{key}={_python(v)}" for key, v in arguments.items()),
    ),
    "lfm2": (
        "<|tool_call_start|>[", "NAME(ARGS)", ", ", "]<|tool_call_end|>",
        lambda arguments: ", ".join(f"{key}={_python(v)}" for key, v in arguments.items()),
    ),
    "llama3": ("", '{"name": "NAME", "parameters": ARGS}', "; ", "", _json),
    "mistral": ("", "[TOOL_CALLS]NAME[ARGS]ARGS", "", "", _json),
    "deepseek-r1": (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGS\n```<｜tool▁call▁end｜>",
        "\n", "<｜tool▁calls▁end｜>", _json,
    ),
    "deepseek-v3.1": (
        "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",
        "", "<｜tool▁calls▁end｜>", _json,
    ),
    "deepseek-v3": ("", '```json\n{"name": "NAME", "parameters": ARGS}\n```', "\n", "", _json),
    "kimi-k2": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:7<|tool_call_argument_begin|>ARGS<|tool_call_end|>",
        "", "<|tool_calls_section_end|>", _json,
    ),
    "glm4": ("", "NAME\nARGS", "<|assistant|>", "", _json),
    "harmony": (
        "", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGS",
        "<|end|><|start|>assistant", "", _json,
    ),
    "functionary": ("", " to=functions.NAME:\nARGS", "\nassistant", "", _json),
    "functionary-v1": (
        "", "<|START_OF_FUNCTION_CALL|>NAME:\nARGS", "<|END_OF_FUNCTION_CALL|>", "", _json,
    ),
    "functionary-v2": (
        "", "NAME\n<|content|>ARGS", "\n<|from|>assistant\n<|recipient|>", "", _json,
    ),
    "chatml-function-calling": ("", "functions.NAME:\nARGS", "\n", "", _json),
}  # fmt: skip

# What comes before a message of text, and what leads from that text to calls.
TEXT_FRAMING = {
    "harmony": ("<|channel|>final<|message|>", "<|end|><|start|>assistant"),
    "glm4": ("\n", "<|assistant|>"),
    "functionary-v2": ("all\n<|content|>", "\n<|from|>assistant\n<|recipient|>"),
    "functionary": (":\n", "\nassistant"),
    "chatml-function-calling": ("message:\n", "\n"),
}

# A call has no marker, and its format puts it at the start of the turn.
LEADING = ("llama3", "pythonic", "chatml-function-calling")
# A call has no marker, and after text it must start a line and end the turn.
FINAL = ("deepseek-v3", "functionary")
TAGGED = ("qwen3-xml", "seed-oss", "glm4.5", "minimax-m2", "deepseek-v3.2")

THINKING = {
    "harmony": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    "mistral": "[THINK]{}[/THINK]",
    "seed-oss": "<seed:think>{}</seed:think>",
    "gemma4": "<|channel>thought\n{}\n<channel|>",
}


def write_thinking(dialect, text):
    return THINKING.get(dialect, "<think>\n{}\n</think>\n\n").format(text)


def write_calls(dialect, calls):
    before, one, between, after, write = _SPELLINGS[dialect]
    head, _, tail = one.rpartition("ARGS")
    texts = [head.replace("NAME", name) + write(arguments) + tail for name, arguments in calls]
    return before + between.join(texts) + after

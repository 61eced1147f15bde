"""The formats that can be chosen by name, each as its model's publisher writes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from router.formats.markup import PlainMarkup, ToolMarkup
from router.formats.placements import TEXT_FIRST, Placement
from router.formats.typescript import Namespace
from router.types.conversation import Tool

_ASSISTANT = "You are an assistant. Answer the user clearly and accurately."
_PROGRAMMER = "You are an assistant to a programmer. Answer with correct, clear code."
_CALLER = f"{_ASSISTANT} Call a function when the answer needs one."

_CHATML = PlainMarkup(
    system="<|im_start|>system\n{}<|im_end|>\n",
    user="<|im_start|>user\n{}<|im_end|>\n",
    assistant="<|im_start|>assistant\n{}<|im_end|>\n",
    stops=("<|im_end|>",),
    system_anywhere=True,
)
_LLAMA_3 = PlainMarkup(
    system="<|start_header_id|>system<|end_header_id|>\n\n{}<|eot_id|>",
    user="<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
    assistant="<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
    stops=("<|eot_id|>",),
    system_anywhere=True,
    trims=True,
)
_QWEN = replace(
    _CHATML, stops=("<|im_end|>", "<|endoftext|>"), default_system="You are a helpful assistant."
)
_VICUNA = PlainMarkup(
    system="{} ",
    user="USER: {} ",
    assistant="ASSISTANT: {}</s>",
    cue="ASSISTANT:",
    stops=("</s>",),
    default_system=_ASSISTANT,
)
_LLAVA = replace(_VICUNA, placement=Placement(after="\n"))
_MEETKAI = Namespace(full_stop=True)
_EARLY_MEETKAI = Namespace(full_stop=False)


def _chatml_functions(tools: Sequence[Tool]) -> str:
    listed = "".join(
        f"functions.{tool.name}:\n{json.dumps(tool.parameters or {}, ensure_ascii=False)}\n"
        + (f"{tool.description}\n\n" if tool.description else "\n")
        for tool in tools
    )
    return (
        f"These are the functions that you can call:\n\n{listed}"
        "Each reply is either words or calls. Write words like this:\n\n"
        "message:\n<your words>\n\n"
        "Write each call like this:\n\n"
        'functions.<function_name>:\n{"parameter": "value"}'
    )


NAMED_FORMATS: Mapping[str, PlainMarkup | ToolMarkup] = {
    "alpaca": PlainMarkup(
        system="{}\n\n",
        user="### Instruction:\n{}\n\n",
        assistant="### Response:{}</s>\n\n",
        stops=("</s>", "### Instruction:"),
    ),
    "baichuan": PlainMarkup(
        system="{}",
        user="<reserved_102>{}",
        assistant="<reserved_103>{}",
        stops=("</s>", "<reserved_102>"),
    ),
    "baichuan-2": PlainMarkup(
        system="{}",
        user="<reserved_106>{}",
        assistant="<reserved_107>{}",
        stops=("</s>", "<reserved_106>"),
    ),
    "chatglm3": PlainMarkup(
        opening="[gMASK]sop",
        system="<|system|>\n {}",
        user="<|user|>\n {}",
        assistant="<|assistant|>\n {}",
        cue="<|assistant|>",
        stops=("</s>", "<|user|>", "<|observation|>"),
        system_anywhere=True,
    ),
    "chatml": _CHATML,
    "gemma": PlainMarkup(
        system=None,
        user="<start_of_turn>user\n{}<end_of_turn>\n",
        assistant="<start_of_turn>model\n{}<end_of_turn>\n",
        stops=("<end_of_turn>",),
        trims=True,
    ),
    "intel": PlainMarkup(
        system="### System:\n{}\n",
        user="### User:\n{}\n",
        assistant="### Assistant:\n{}\n",
        stops=("</s>", "### User:"),
        default_system=_ASSISTANT,
    ),
    "llama-2": PlainMarkup(
        system="<<SYS>>\n{}\n<</SYS>>\n\n",
        user="<s>[INST] {} [/INST]",
        assistant=" {} </s>",
        cue="",
        stops=("</s>",),
        system_inside_user=True,
        trims=True,
    ),
    "llama-3": _LLAMA_3,
    "mistral-instruct": PlainMarkup(
        system=None, user="[INST] {} [/INST]", assistant=" {}</s>", cue="", stops=("</s>",)
    ),
    "mistrallite": PlainMarkup(
        system=None,
        user="<|prompter|>{}</s>",
        assistant="<|assistant|>{}</s>",
        stops=("</s>", "<|prompter|>"),
    ),
    "oasst_llama": PlainMarkup(
        system="<|system|>{}</s>",
        user="<|prompter|>{}</s>",
        assistant="<|assistant|>{}</s>",
        stops=("</s>",),
    ),
    "open-orca": PlainMarkup(
        system="{}<|end_of_turn|>",
        user="User: {}<|end_of_turn|>",
        assistant="Assistant: {}<|end_of_turn|>",
        cue="Assistant:",
        stops=("<|end_of_turn|>",),
        default_system=_ASSISTANT,
    ),
    "openbuddy": PlainMarkup(
        system="{}\n\n",
        user="User: {}\n",
        assistant="Assistant: {}\n",
        cue="Assistant:",
        stops=("</s>", "\nUser:"),
        default_system=_ASSISTANT,
    ),
    "openchat": PlainMarkup(
        system="{}<|end_of_turn|>",
        user="GPT4 Correct User: {}<|end_of_turn|>",
        assistant="GPT4 Correct Assistant: {}<|end_of_turn|>",
        cue="GPT4 Correct Assistant:",
        stops=("<|end_of_turn|>",),
    ),
    "phind": PlainMarkup(
        system="### System Prompt\n{}\n\n",
        user="### User Message\n{}\n\n",
        assistant="### Assistant\n{}\n\n",
        stops=("</s>", "### User Message"),
        default_system=_PROGRAMMER,
    ),
    "pygmalion": PlainMarkup(
        system="<|system|>{}",
        user="<|user|>{}",
        assistant="<|model|>{}",
        stops=("</s>", "<|user|>"),
    ),
    "qwen": _QWEN,
    "redpajama-incite": PlainMarkup(
        system="{}\n",
        user="<human>: {}\n",
        assistant="<bot>: {}\n",
        cue="<bot>:",
        stops=("<human>",),
    ),
    "saiga": PlainMarkup(
        system="<s>system\n{}</s>",
        user="<s>user\n{}</s>",
        assistant="<s>bot\n{}</s>",
        stops=("</s>",),
        system_anywhere=True,
    ),
    "snoozy": PlainMarkup(
        system="### Instruction:\n{}\n",
        user="### Prompt: {}\n",
        assistant="### Response: {}\n",
        cue="### Response:",
        stops=("### Prompt", "### Response", "### Instruction"),
        default_system=_ASSISTANT,
    ),
    "vicuna": _VICUNA,
    "zephyr": PlainMarkup(
        system="<|system|>\n{}</s>\n",
        user="<|user|>\n{}</s>\n",
        assistant="<|assistant|>\n{}</s>\n",
        stops=("</s>",),
        system_anywhere=True,
    ),
    "llama-3-vision-alpha": replace(_LLAMA_3, placement=Placement()),
    "llava-1-5": _LLAVA,
    "llava-1-6": _LLAVA,
    "minicpm-v-2.6": replace(
        _QWEN, placement=Placement(placeholders={"image": "(<image>./</image>)"}, after="\n")
    ),
    "moondream": PlainMarkup(
        system=None,
        user="Question: {}\n\n",
        assistant="Answer: {}\n\n",
        cue="Answer:",
        stops=("<|endoftext|>", "\n\nQuestion:"),
        placement=Placement(after="\n\n", text_key="text"),
    ),
    "nanollava": PlainMarkup(
        system="<|im_start|>system\n{}<|im_end|>",
        user="<|im_start|>user\n{}<|im_end|>",
        assistant="<|im_start|>assistant\n{}<|im_end|>",
        stops=("<|im_end|>",),
        default_system=_ASSISTANT,
        placement=Placement(after="\n"),
    ),
    "obsidian": PlainMarkup(
        system="<|im_start|>system\n{}\n###\n",
        user="<|im_start|>user\n{}\n###\n",
        assistant="<|im_start|>assistant\n{}\n###\n",
        stops=("###",),
        placement=Placement(TEXT_FIRST, before="\n"),
    ),
    "chatml-function-calling": ToolMarkup(
        dialect="chatml-function-calling",
        system="<|im_start|>system\n{}<|im_end|>\n",
        user="<|im_start|>user\n{}<|im_end|>\n",
        assistant="<|im_start|>assistant\n{}<|im_end|>\n",
        assistant_with_tools="<|im_start|>assistant\nmessage:\n{}<|im_end|>\n",
        cue="<|im_start|>assistant\n",
        cue_with_tools="<|im_start|>assistant\n",
        stops=("<|im_end|>",),
        declare=_chatml_functions,
        calling_turn="<|im_start|>assistant\n{}<|im_end|>\n",
        text_before_calls="message:\n{}<|im_end|>\n<|im_start|>assistant\n",
        call="functions.{name}:\n{arguments}",
        between_calls="\n",
        result="<|im_start|>tool\n{}<|im_end|>\n",
    ),
    "functionary": ToolMarkup(
        dialect="functionary",
        system="system:\n{}\n",
        user="user:\n</s>{}\n",
        assistant="assistant:\n{}\n",
        cue="assistant:\n",
        cue_with_tools="assistant",
        stops=("</s>", "\nuser:"),
        declare=_EARLY_MEETKAI.write,
        preamble=_CALLER,
        text_before_calls="assistant:\n{}\n",
        call="assistant to=functions.{name}:\n{arguments}</s>",
        result="function name=functions.{name}:\n{}\n",
        parallel_calls=False,
    ),
    "functionary-v1": ToolMarkup(
        dialect="functionary-v1",
        system="system:\n{}<|END_OF_SYSTEM|>\n",
        user="user:\n{}<|END_OF_USER|>\n",
        assistant="assistant:\n{}<|END_OF_ASSISTANT|>\n",
        cue="assistant:\n",
        cue_with_tools="assistant:\n",
        stops=("<|END_OF_ASSISTANT|>", "<|END_OF_FUNCTION_CALL|>"),
        declare=_MEETKAI.write,
        declares_no_tools=True,
        preamble=_CALLER,
        calling_turn="assistant:\n{}\n",
        text_before_calls="{}\n",
        call="<|START_OF_FUNCTION_CALL|>{name}:\n{arguments}<|END_OF_FUNCTION_CALL|>",
        result="function name={name}:\n{}<|END_OF_FUNCTION_RESULT|>\n",
        parallel_calls=False,
    ),
    "functionary-v2": ToolMarkup(
        dialect="functionary-v2",
        system="<|from|>system\n<|recipient|>all\n<|content|>{}\n",
        user="<|from|>user\n<|recipient|>all\n<|content|>{}\n",
        assistant="<|from|>assistant\n<|recipient|>all\n<|content|>{}<|stop|>\n",
        cue="<|from|>assistant\n<|recipient|>all\n<|content|>",
        cue_with_tools="<|from|>assistant\n<|recipient|>",
        stops=("<|stop|>",),
        declare=_MEETKAI.write,
        declares_no_tools=True,
        preamble=_CALLER,
        calling_turn="{}<|stop|>\n",
        text_before_calls="<|from|>assistant\n<|recipient|>all\n<|content|>{}\n",
        call="<|from|>assistant\n<|recipient|>{name}\n<|content|>{arguments}",
        between_calls="\n",
        result="<|from|>{name}\n<|recipient|>all\n<|content|>{}\n",
    ),
}

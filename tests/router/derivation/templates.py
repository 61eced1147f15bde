"""A template for each kind of syntax. `@a` to `@h` stand for words that no model has."""

_FRAME = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|from|>{{ m.role }}<|body|>"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}TURN{% endif %}<|@h|>{% endfor %}"
    "{% if add_generation_prompt %}<|from|>assistant<|body|>{% endif %}"
)
_THINKING = "{% if m.reasoning_content %}<@g>{{ m.reasoning_content }}</@g>{% endif %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_NAME = "{{ c.function.name }}"


def _calls(call, before="", between="", after=""):
    each = f"{call}{{% if not loop.last %}}{between}{{% endif %}}"
    loop = f"{{% for c in m.tool_calls %}}{each}{{% endfor %}}"
    return f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"


def _each(member, between=""):
    return (
        f"{{% for k, v in c.function.arguments.items() %}}{member}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


def _inline(*parts, macros=""):
    return macros + _FRAME.replace("TURN", _THINKING + "{{ m.content }}" + _calls(*parts))


def _messages(thinking, answer, call):
    onward = "<|@a|><|from|>assistant<|body|>"
    turn = (
        f"{{% if m.reasoning_content %}}{thinking}"
        f"{{{{ m.reasoning_content }}}}{onward}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{onward}{{% endif %}}{{% endif %}}{_calls(call, between=onward)}"
    )
    return _FRAME.replace("TURN", turn)


_RAW = "{{ v if v is string else v | tojson }}"
_NEWLINE = "{{ '\\n' }}"
_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number "
    "else 'object' if v is mapping else 'array' }}"
)
_ELEMENTS = (
    "{% macro x(v) %}{% if v is mapping %}{% for k, w in v.items() %}"
    "P<{{ k }}>{{ x(w) }}P</{{ k }}>"
    "{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for w in v %}"
    "P<@c>{{ x(w) }}P</@c>{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_RAW_QUOTES = (
    "{% macro x(v) %}{% if v is mapping %}{{ '{' }}{% for k, w in v.items() %}{{ k }}:{{ x(w) }}"
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is string %}<|@c|>{{ v }}<|@c|>"
    "{% elif v is iterable %}[{% for w in v %}{{ x(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "an object": _inline(f'<@a>{{"@b": "{_NAME}", "@c": {_ARGUMENTS}}}</@a>', "", _NEWLINE),
    "a list of objects with ids": _inline(
        f'{{"@d": "{{{{ loop.index }}}}", "@b": "{_NAME}", "@c": {_ARGUMENTS}}}',
        "<|@a|>[",
        ", ",
        "]<|@e|>",
    ),
    "lines of objects": _inline(
        f'{{"name": "{_NAME}", "@c": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}',
        f"<@a>{_NEWLINE}",
        _NEWLINE,
        f"{_NEWLINE}</@a>",
    ),
    "the name as a key": _inline(f'{{"{_NAME}": {_ARGUMENTS}}}', "<@a>[", ", ", "]</@a>"),
    "an id, a name and JSON": _inline(
        f"<|@a|>{{{{ c.id }}}}<|@b|>{_NAME}<|@c|>{_ARGUMENTS}<|@d|>", "<|@e|>"
    ),
    "the name within the id": _inline(f"<|@a|>{{{{ c.id }}}}<|@c|>{_ARGUMENTS}<|@d|>"),
    "tags with Python's values": _inline(
        f"<@a={_NAME}>{_NEWLINE}"
        + _each(f"<@b={{{{ k }}}}>{_NEWLINE}{{{{ v }}}}{_NEWLINE}</@b>{_NEWLINE}")
        + "</@a>"
    ),
    "tags round keys": _inline(
        f"<@a>{_NAME}" + _each(f"<@b>{{{{ k }}}}</@b><@c>{_RAW}</@c>") + "</@a>"
    ),
    "tags with CDATA": _inline(
        f'<@a n="{_NAME}">'
        + _each(
            '<@b n="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>'
            f"{{% else %}}{_RAW}{{% endif %}}</@b>"
        )
        + "</@a>"
    ),
    "elements of control tokens": _inline(
        f'<|@a|>call of="{_NAME}" n="{{{{ loop.index }}}}"<|@c|>'
        + _each(f'<|@a|>arg key="{{{{ k }}}}" is="{_TYPE}"<|@c|>{_RAW}<|@b|>arg<|@c|>')
        + "<|@b|>call<|@c|>",
        "<|@a|>calls<|@c|>",
        "",
        "<|@b|>calls<|@c|>",
    ),
    "nested elements": _inline(
        f'<@a name="{_NAME}">{{{{ x(c.function.arguments) }}}}</@a>',
        macros=_ELEMENTS.replace("P", ""),
    ),
    "nested elements after a token": _inline(
        f'<|@d|><@a name="{_NAME}">{{{{ x(c.function.arguments) }}}}<|@d|></@a>',
        "<@b>",
        _NEWLINE,
        "</@b>",
        macros=_ELEMENTS.replace("P", "<|@d|>"),
    ),
    "Python": _inline(
        f"{_NAME}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        "<|@a|>[",
        ", ",
        "]<|@b|>",
    ),
    "raw quotes": _inline(
        f"<|@a|>@b:{_NAME}{{{{ x(c.function.arguments) }}}}<|@d|>", macros=_RAW_QUOTES
    ),
    "messages with a recipient": _messages(
        "for=@b<|@c|>",
        "for=@d<|@c|>",
        f'for={_NAME}<|@c|><@e name="{_NAME}">'
        + _each(f'<@f name="{{{{ k }}}}">{_RAW}</@f>')
        + "</@e>",
    ),
    "messages with a type": _messages(
        "<|@b|>", "<|@c|>", f'{_NAME}<|@d|>{{"name":"{_NAME}","@e":{_ARGUMENTS}}}'
    ),
}


def template(kind, words=("qa", "qb", "qc", "qd", "qe", "qf", "qg", "qh")):
    source = TEMPLATES[kind]
    for letter, word in zip("abcdefgh", words, strict=True):
        source = source.replace(f"@{letter}", word)
    return source

"""Ollama's Modelfile.

Ollama cannot run a Jinja template. So we render made-up conversations with the model's own,
see what stands around each message, and say the same in Go's template language.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from .prompting import Prompting

_OLLAMAS_CONTEXT = 4096  # its default. It cuts a longer prompt in silence
_SYSTEM, _QUESTION, _REPLY, _NEXT = "Ssss0", "Qqqq1", "Rrrr2", "Nnnn3"
_ROLES = {_SYSTEM: "system", _QUESTION: "user", _REPLY: "assistant", _NEXT: "user"}
_TEMPLATE = """\
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}
{{- else }}{{ %(opening)s }}
{{- end }}
{{- $between := "" }}
{{- range .Messages }}
  {{- if eq .Role "user" }}{{ $between }}{{ .Content }}
  {{- else if eq .Role "assistant" }}{{ %(before_reply)s }}{{ .Content }}{{ $between = %(after_reply)s }}
  {{- end }}
{{- end }}
{{- %(closing)s }}"""


class NoModelfile(Exception):
    """Ollama could not be made to prompt this model as the run did. The message says why."""


class Layout(NamedTuple):
    """The text that a chat template puts around the messages."""

    opening: str  # before the first question, if the caller gives no system message
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    closing: str  # after the last question


def modelfile(tokenizer: Any, prompting: Prompting, stops: Sequence[int], context: int, adds_bos: bool) -> str:
    """`tokenizer` has the exported template. With `adds_bos`, Ollama starts each prompt with that token itself."""
    layout = layout_of(tokenizer)
    if adds_bos:
        layout = _without_bos(layout, tokenizer.bos_token)
    template = _TEMPLATE % {name: _in_go(text) for name, text in layout._asdict().items()}

    sampling = prompting.sampling
    parameters = {  # every one, since Ollama's own defaults truncate and penalise
        "temperature": prompting.temperature,
        "top_k": max(0, sampling["top_k"]),
        "top_p": sampling["top_p"],
        "min_p": sampling["min_p"] or 0,
        "repeat_penalty": sampling["repetition_penalty"],
        "repeat_last_n": context,
        "num_predict": prompting.max_tokens,
        "num_ctx": max(context, _OLLAMAS_CONTEXT),
    }
    lines = ["FROM .", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    for stop in map(tokenizer.decode, stops):
        if stop.isprintable() and '"' not in stop:  # Ollama finds the others by their numbers, in generation_config
            lines.append(f'PARAMETER stop "{stop}"')
    return "\n".join(lines) + "\n"


def layout_of(tokenizer: Any) -> Layout:
    opening, closing = _around(tokenizer, _QUESTION)
    before_system, after_system, _ = _around(tokenizer, _SYSTEM, _QUESTION)
    _, before_reply, after_reply, _ = _around(tokenizer, _QUESTION, _REPLY, _NEXT)
    whole = _around(tokenizer, _SYSTEM, _QUESTION, _REPLY, _NEXT)
    if whole != [before_system, after_system, before_reply, after_reply, closing]:
        raise NoModelfile("the chat template changes earlier turns as a conversation grows")
    return Layout(opening, before_system, after_system, before_reply, after_reply, closing)


def _around(tokenizer: Any, *contents: str) -> list[str]:
    """The text before, between and after these messages."""
    messages = [{"role": _ROLES[content], "content": content} for content in contents]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise NoModelfile(f"the chat template refuses a system message or a second question ({error})") from None
    parts = re.split(f"({'|'.join(contents)})", text)
    if parts[1::2] != list(contents):
        raise NoModelfile("the chat template leaves out, repeats or reorders messages")
    return parts[::2]


def _without_bos(layout: Layout, bos: str) -> Layout:
    if not (bos and layout.opening.startswith(bos) and layout.before_system.startswith(bos)):
        raise NoModelfile("Ollama would start each prompt with a token that the chat template does not have")
    return layout._replace(opening=layout.opening[len(bos) :], before_system=layout.before_system[len(bos) :])


def _in_go(text: str) -> str:
    """A string literal in plain ASCII with no quote inside: a Modelfile drops odd characters, and ends at quotes."""

    def escape(found: re.Match[str]) -> str:
        character = found[0]
        return {"\n": r"\n", "\\": r"\\"}.get(character, rf"\U{ord(character):08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escape, text) + '"'

"""A run's way of prompting and sampling, put into the files that transformers and vLLM read."""

from dataclasses import dataclass
from typing import Any

from .. import runfolder
from ..recipe import Recipe
from ..runfolder import RunFolder
from ..trl_fields import SAMPLING
from .data import ASK_FOR_BOX

# These go before the model's own template, and change the messages that it gets. They print nothing.
# Each value is put in as its repr, which Jinja reads as Python does, so a user's text stays text.
_OPTION = """\
{%- if NAME is not defined %}{% set NAME = VALUE %}{% endif %}
"""
_SYSTEM = """\
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': VALUE}] + messages %}
{%- endif %}
"""
_SUFFIX = """\
{%- set run = namespace(suffix=VALUE, done=false, messages=[]) %}
{%- for turn in messages[::-1] %}
    {%- if turn['role'] == 'user' and not run.done %}
        {%- set run.done = true %}
        {%- set said = turn['content'] if turn['content'] is string else turn['content'] | join(attribute='text') %}
        {%- set turn = dict(turn, content=said if said.endswith(run.suffix) else said + run.suffix) %}
    {%- endif %}
    {%- set run.messages = [turn] + run.messages %}
{%- endfor %}
{%- set messages = run.messages %}
"""


@dataclass(frozen=True)
class Prompting:
    """What a run's held-out score adds to a question, and how it samples the reply.

    `has_an_opening` says that the data set's prompts have messages of their own before the question.
    Those may be private, so they are not here.
    """

    system: str
    suffix: str
    options: dict[str, Any]  # of the chat template
    temperature: float
    sampling: dict[str, Any]  # top_p and its kin
    max_tokens: int
    has_an_opening: bool = False

    @classmethod
    def of(cls, run: RunFolder) -> "Prompting":
        recipe = Recipe(**run.about["recipe"])
        first_prompt = next(runfolder.each_row(run.path / runfolder.PROBLEMS))["prompt"]
        asks_for_a_box = first_prompt[-1]["content"].endswith(ASK_FOR_BOX)
        return cls(
            system=recipe.system_prompt,
            suffix=recipe.prompt_suffix or (ASK_FOR_BOX if asks_for_a_box else ""),
            options=recipe.template_options,
            temperature=recipe.held_out.temperature,
            sampling=SAMPLING | recipe.sampling,
            max_tokens=recipe.max_tokens,
            has_an_opening=len(first_prompt) > 1 + bool(recipe.system_prompt),
        )

    def around(self, template: str) -> str:
        """A chat template that does all this by itself. A caller's own system message or option still wins."""
        options = {name: value for name, value in self.options.items() if name.isidentifier()}
        lines = [_filled(_OPTION, value, name) for name, value in options.items()]
        if self.system:
            lines.append(_filled(_SYSTEM, self.system))
        if self.suffix:
            lines.append(_filled(_SUFFIX, self.suffix))
        return "".join(lines) + template

    def generation_config(self, base: dict[str, Any], stops: tuple[int, ...]) -> dict[str, Any]:
        """The content of generation_config.json. Of the base's own, only the tokens stay."""
        tokens = {key: base[key] for key in ("bos_token_id", "pad_token_id") if base.get(key) is not None}
        tokens = {"pad_token_id": stops[0]} | tokens | {"eos_token_id": list(stops)}
        sampling = {key: value for key, value in self.sampling.items() if value is not None}
        sampling |= {"do_sample": True, "temperature": self.temperature, "top_k": max(0, sampling["top_k"])}
        if not self.temperature:
            # vLLM ignores do_sample, and transformers refuses to save a temperature of 0. Both obey this.
            sampling |= {"temperature": 1.0, "top_k": 1}
        return tokens | sampling | {"max_new_tokens": self.max_tokens}


def _filled(lines: str, value: Any, name: str = "") -> str:
    before, after = (part.replace("NAME", name) for part in lines.split("VALUE"))
    return before + repr(value) + after

"""Reads a model's replies with TRL's parser where TRL knows its template, so that reasoning and calls stand apart."""

from typing import Any

from trl import chat_template_utils as templates

from ..errors import InputError
from ..recipe import Recipe
from ..task.chat import Chat


def chat_of(recipe: Recipe, tokenizer: Any, stops: tuple[int, ...]) -> Chat:
    """Changes the tokenizer as TRL's rollout worker would."""
    if not getattr(tokenizer, "response_template", None):
        try:
            templates.add_response_schema(tokenizer)
        except ValueError:
            if recipe.has_tools:
                raise _no_tools(recipe, "TRL does not know its template, and it has no response_template") from None
            return Chat.of(recipe, tokenizer, stops)
    if recipe.has_tools:
        if "tool_calls" not in tokenizer.response_template["fields"] or not templates.supports_tool_calling(tokenizer):
            raise _no_tools(recipe, "its templates have no place for a call and its result")
        if not templates.is_chat_template_prefix_preserving(tokenizer):
            try:
                tokenizer.chat_template = templates.get_training_chat_template(tokenizer)
            except ValueError:
                raise _no_tools(recipe, "its chat template rewrites earlier turns") from None
    return Chat.of(recipe, tokenizer, stops, templates.parse_response)


def _no_tools(recipe: Recipe, why: str) -> InputError:
    return InputError(f"model={recipe.model} cannot call tools: {why}. Qwen2.5-Instruct and Qwen3 models can.")

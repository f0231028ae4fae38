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
    fields = _fields_in_use(tokenizer, recipe.has_tools)
    if list(fields) == ["content"] and not recipe.has_tools:
        return Chat.of(recipe, tokenizer, stops)
    tokenizer.response_template = tokenizer.response_template | {"fields": fields}
    if recipe.has_tools:
        if "tool_calls" not in fields or not templates.supports_tool_calling(tokenizer):
            raise _no_tools(recipe, "its templates have no place for a call and its result")
        if not templates.is_chat_template_prefix_preserving(tokenizer):
            try:
                tokenizer.chat_template = templates.get_training_chat_template(tokenizer)
            except ValueError:
                raise _no_tools(recipe, "its chat template rewrites earlier turns") from None
    return Chat.of(recipe, tokenizer, stops, templates.parse_response)


def _fields_in_use(tokenizer: Any, has_tools: bool) -> dict[str, Any]:
    """A parser cuts out what it knows. With no tools a call stays text, as do the tags of a non-thinking model."""
    thinks = any(word in str(tokenizer.chat_template) for word in ("think", "reasoning"))
    unused = [*(() if has_tools else ["tool_calls"]), *(() if thinks else ["reasoning_content"])]
    fields = {name: field for name, field in tokenizer.response_template["fields"].items() if name not in unused}
    if "content" in fields:  # or the text after a thought or a call would replace the text before it
        fields["content"] = fields["content"] | {"repeats": True, "join": "\n"}
    return fields


def _no_tools(recipe: Recipe, why: str) -> InputError:
    return InputError(f"model={recipe.model} cannot call tools: {why}. Qwen2.5-Instruct and Qwen3 models can.")

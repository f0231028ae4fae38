"""What a model's chat template does, found by rendering a made-up conversation with it."""

from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from .lengths import Problem

_QUESTION = {"role": "user", "content": "Qqqq"}
_REPLY = {"role": "assistant", "content": "Rrrr"}


def end_of_turn(tokenizer: Any) -> int | None:
    """The first control token that the template puts after a reply.

    A model that was tuned with it writes that one.
    """
    # Some templates mark only the next turn's start.
    for messages in ([_QUESTION, _REPLY], [_QUESTION, _REPLY, _QUESTION]):
        after = _render(tokenizer, messages).partition(_REPLY["content"])[2]
        if tokens := _control_tokens(tokenizer, after):
            return tokens[0]
    return None


def refuse_templated(problems: Sequence[Problem], tokenizer: Any) -> None:
    """Raises InputError if a prompt has been through the model's template already."""
    rendered = _render(tokenizer, [_QUESTION], add_generation_prompt=True)
    before, _, after = rendered.partition(_QUESTION["content"])
    tokens = _control_tokens(tokenizer, before)
    opening = before[before.rfind(tokenizer.decode(tokens[-1:])) :].strip() if tokens else ""
    closing = after.strip()

    def is_templated(text: str) -> bool:
        return bool(opening and opening in text) or bool(closing and text.rstrip().endswith(closing))

    texts = (problem["prompt"][-1]["content"] for problem in problems)
    found = [number for number, text in enumerate(texts, 1) if is_templated(text)]
    if found:
        raise InputError(
            f"{len(found):,} of the prompts, such as problem {found[0]}, hold the model's own chat template already "
            f"({opening or closing!r}), and it would go around them again. Keep only the user's words, and put the "
            "rest in system_prompt. Or give each prompt as a list of messages."
        )


def _render(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        # There is no template, or it wants other messages. Both are reported where prompts are made.
        return ""


def _control_tokens(tokenizer: Any, text: str) -> list[int]:
    """Its special tokens, or failing those any that were added to the vocabulary and are not blank."""
    known = tokenizer.added_tokens_decoder
    ids = tokenizer.encode(text, add_special_tokens=False)
    added = [token for token in ids if token in known and known[token].content.strip()]
    return [token for token in added if known[token].special] or added

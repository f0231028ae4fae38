"""One rollout, turn by turn.

Training, the checks, `filter` and evaluation all prompt and read a model this way.
"""

import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from ..recipe import Recipe
from .prompts import Message
from .replies import as_written, reply_text

BROKEN_OFF = {  # the other endings are `stop` and `length`
    "tool_error": "a tool call failed",
    "tool_timeout": "a tool took longer than tool_timeout_s",
    "context": "the conversation outgrew the context",
    "too_many_calls": "the calls passed trl.max_tool_calling_iterations",
}
_END_OF_A_PROMPT = 16  # tokens


@dataclass(frozen=True)
class Chat:
    """A model's way of talking, and a recipe's limits. With no `parse`, a reply is all text."""

    tokenizer: Any
    stops: tuple[int, ...]
    # Takes the tokenizer, the reply and its prompt.
    parse: Callable[[Any, list[int], list[int]], Message] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    room: int = sys.maxsize  # for a prompt
    most_rounds: int | None = None  # of tool calls
    tool_timeout_s: float = 30.0

    @classmethod
    def of(cls, recipe: Recipe, tokenizer: Any, stops: tuple[int, ...], parse: Any = None) -> "Chat":
        room = recipe.context - recipe.max_tokens
        rounds: Any = recipe.trl.get("max_tool_calling_iterations")
        return cls(tokenizer, stops, parse, recipe.template_options, room, rounds, recipe.tool_timeout_s)

    def prompt_ids(self, messages: list[Message], tools: Sequence[Any] = ()) -> list[int]:
        options = {"add_generation_prompt": True, "return_dict": False, "tools": list(tools) or None}
        return self.tokenizer.apply_chat_template(messages, **options, **self.template_options)

    def message(self, ids: list[int], prompt_ids: list[int]) -> Message:
        """The reply as a reward reads it.

        A thought is never its `content`, even one that was cut off.
        """
        message = self._read(ids, prompt_ids)
        if message.get("reasoning_content") or not self.opens_a_thought(prompt_ids):
            return message
        thought, closed, answer = reply_text(self.tokenizer, ids, self.stops).partition("</think>")
        if closed and self.parse:
            return message
        return {"role": "assistant", "reasoning_content": thought.strip(), "content": answer.strip()}

    def opens_a_thought(self, prompt_ids: list[int]) -> bool:
        return self.tokenizer.decode(prompt_ids[-_END_OF_A_PROMPT:]).rstrip().endswith("<think>")

    def _read(self, ids: list[int], prompt_ids: list[int]) -> Message:
        if not self.parse:
            return self._unparsed(ids)
        stopped = bool(ids) and ids[-1] in self.stops
        message = self._parsed(ids, prompt_ids)
        if stopped and ids[-1] != self.stops[0] and not message.get("tool_calls"):
            # A parser may know only the first stop token, and Llama 3.2 ends a call with another.
            message = self._parsed([*ids[:-1], self.stops[0]], prompt_ids)
        return message

    def _parsed(self, ids: list[int], prompt_ids: list[int]) -> Message:
        assert self.parse
        try:
            message = self.parse(self.tokenizer, ids, prompt_ids)
            # Refuses a call with a lone surrogate, or nested too deeply to be sent on.
            to_json(message)
        except (RecursionError, ValueError):
            return self._unparsed(ids)
        if message.get("reasoning_content") and ids[-1] in self.stops:  # a thought that is never closed keeps it
            message["reasoning_content"] = message["reasoning_content"].removesuffix(self.tokenizer.decode(ids[-1:]))
        return message | {"content": message["content"].strip()}

    def _unparsed(self, ids: list[int]) -> Message:
        return {"role": "assistant", "content": reply_text(self.tokenizer, ids, self.stops)}


class Turn(NamedTuple):
    """What one request was sent and got back.

    The last three are known only of a replica's reply.
    """

    prompt_ids: list[int]
    ids: list[int]
    logprobs: Sequence[float] = ()
    replica: int | None = None
    version: int = 0


# Takes a name and arguments. Gives the answer, and the rollout's ending if the tool failed.
CallTool = Callable[[str, Any], Awaitable[tuple[str, str]]]


class Conversation:
    """One rollout. `hold` plays it to its end.

    Then `completion` holds the messages after the prompt, and `ending` says why there are no more.
    `tools` are JSON schemas, as the model is told of them.
    """

    def __init__(self, chat: Chat, prompt: list[Message], tools: Sequence[dict[str, Any]] = ()) -> None:
        self.chat, self.prompt = chat, prompt
        self.tools = {tool["function"]["name"]: tool for tool in tools}
        self.completion: list[Message] = []
        self.turns: list[Turn] = []
        self.calls = self.failed_calls = 0
        self.own_rewards: dict[str, float | None] = {}  # an environment's
        self.ending = ""
        self.next_prompt: list[int] | None = None
        self._ask()
        # An environment's first words left no room, and a reward still needs a message.
        if self.ending:
            self.completion.append({"role": "assistant", "content": ""})

    async def hold(
        self,
        generate: Callable[[list[int]], Awaitable[Turn]],
        call_tool: CallTool | None = None,
    ) -> Self:
        while self.next_prompt:
            wanted = self.add(await generate(self.next_prompt))
            if wanted and call_tool:
                await self._call_tools(wanted, call_tool)
        return self

    @property
    def ids(self) -> list[int]:
        """The tokens that the model wrote."""
        return [token for turn in self.turns for token in turn.ids]

    @property
    def written(self) -> str:
        """All that the model wrote, a turn a line, untrimmed and before any parser has seen it."""
        tokenizer, stops = self.chat.tokenizer, self.chat.stops
        return "\n".join(as_written(tokenizer, turn.ids, stops, turn.prompt_ids) for turn in self.turns)

    @property
    def replica(self) -> int | None:
        """None if several had a part in it."""
        replicas = {turn.replica for turn in self.turns}
        return replicas.pop() if len(replicas) == 1 else None

    def add(self, turn: Turn) -> list[dict[str, Any]]:
        """Takes the model's reply to `next_prompt`. Returns the calls that are to be made."""
        message = self.chat.message(turn.ids, turn.prompt_ids)
        self.completion.append(message)
        self.turns.append(turn)
        self.next_prompt = None
        if not (self.tools and message.get("tool_calls")):
            self.ending = "stop" if turn.ids and turn.ids[-1] in self.chat.stops else "length"
            return []
        if self.chat.most_rounds is not None and len(self.turns) > self.chat.most_rounds:
            self.ending = "too_many_calls"
            return []
        return [call.get("function", call) for call in message["tool_calls"]]

    async def _call_tools(self, wanted: list[dict[str, Any]], call_tool: CallTool) -> None:
        for call in wanted:
            name = call["name"]
            self.calls += 1
            if name in self.tools:
                result, self.ending = await call_tool(name, call["arguments"])
            else:  # as in TRL, the model is told and may try again
                result = str({"error": f"unknown tool {name}"})
            self.failed_calls += bool(self.ending) or name not in self.tools
            self.completion.append({"role": "tool", "name": name, "content": result})
            if self.ending:
                return
        try:
            self._ask()
        except Exception:  # the template refuses the call as the model wrote it
            self.ending = "tool_error"

    def _ask(self) -> None:
        ids = self.chat.prompt_ids(self.prompt + self.completion, list(self.tools.values()))
        if len(ids) > self.chat.room:  # a replica would refuse it
            self.ending = "context"
        else:
            self.next_prompt = ids

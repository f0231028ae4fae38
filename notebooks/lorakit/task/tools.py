"""Goes once the rollout worker uses `Task`."""

from typing import Any

from .task import Task


class Toolbox:
    def __init__(self, recipe: Any) -> None:
        self.recipe, self.task = recipe, None

    async def _play(self, chat: Any, problem: Any, generate: Any) -> Any:
        task: Any = self.task or Task(self.recipe, chat)
        self.task = task
        talk = await task.play(problem, generate)
        talk.task = task
        return talk

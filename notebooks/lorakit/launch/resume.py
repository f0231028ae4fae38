"""The one decision about a run that may be there already: start it, resume it, leave it, or refuse.

It looks only at a folder on this machine. A run on Jobs is first brought home from its bucket.
"""

import enum
from typing import Any, NamedTuple

from .. import runfolder
from ..errors import InputError
from ..keys import Is, Recipe, keys_that
from ..runfolder import RunFolder, older
from ..task.lengths import Say
from ..trl_fields import depends_on_steps
from . import inputs

ALREADY_FINISHED = "This run has already finished. To go on, raise steps."
_START_ANEW = "To train further, start a run in another --out, with this one's adapter as init_adapter."


class Next(enum.Enum):
    """What is left to do."""

    START = enum.auto()  # there is no run, or one that never trained and may give way
    RESUME = enum.auto()  # from the last checkpoint, or from step 0 if there is none
    NOTHING = enum.auto()  # it has ended at the recipe's `steps`


class Decision(NamedTuple):
    """`recipe` is what the run is to go by."""

    next: Next
    recipe: Recipe


def decide(recipe: Recipe, run: RunFolder, say: Say = print) -> Decision:
    """Changes nothing. Raises if this recipe would lose or falsify what the run has done."""
    if not run.exists or (run.is_half_made and not run.has_trained):
        return Decision(Next.START, recipe)
    stored = Recipe(**run.about["recipe"])
    if run.has_trained and (as_begun := older.as_begun(recipe, stored)) is not recipe:
        say(f"{run} keeps the learning rate, batch and sync that it began with.")
        recipe = as_begun
    try:
        check_same_run(recipe, run)
    except InputError:
        if run.has_trained or _may_have_trained_out_of_sight(recipe, stored, run):
            raise
        say(f"{run} has trained no step, so it takes your changes.")
        return Decision(Next.START, recipe)
    return Decision(_what_is_left(recipe.steps, run), _going_by(recipe, stored))


def check_same_run(recipe: Recipe, run: RunFolder) -> None:
    """Refuse to take the run for this recipe's, if its settings or the user's files differ."""
    stored, digests = Recipe(**run.about["recipe"]), run.about["inputs"]
    changes = changed_settings(stored, recipe)
    changes += [key for key in sorted(_naming_files()) if not inputs.could_be_the_same(recipe, stored, key, digests)]
    if changes:
        lines = [f"  {key}: was {getattr(stored, key)!r}, now {getattr(recipe, key)!r}" for key in changes]
        raise InputError("\n".join([f"{run} holds a run with another recipe:", *lines, "Choose another --out."]))
    if recipe.steps != stored.steps and depends_on_steps(recipe.trl):
        raise InputError(f"The learning rate of {run} has a schedule made for {stored.steps} steps. {_START_ANEW}")
    if file := inputs.changed_file(recipe, run):
        raise InputError(
            f"{file} has changed since {run} was trained on it. To train on the new file, choose another --out. "
            "To go on with that run as it was, give its folder as the recipe."
        )
    run.check_copies()


def changed_settings(old: Recipe, new: Recipe) -> list[str]:
    """The keys that make two recipes different experiments, apart from those that name files."""
    ignored = keys_that(Is.FREE) | _naming_files() | {"steps"}
    return [key for key in Recipe.model_fields if key not in ignored and getattr(old, key) != getattr(new, key)]


def record(decision: Decision, run: RunFolder) -> None:
    """Write a decision to resume, or to do nothing, into the run."""
    about = run.about
    changes: dict[str, Any] = {"recipe": decision.recipe.model_dump()}
    if run.final_step:  # `steps` will no longer say where the run ended
        changes["final_step"] = run.final_step
    if decision.next is Next.NOTHING and decision.recipe.steps != about["recipe"]["steps"]:
        run.rewind(decision.recipe.steps)  # an attempt to go further is given up
    if about | changes != runfolder.read_run(run.path):
        run.update(**changes)


def _may_have_trained_out_of_sight(recipe: Recipe, stored: Recipe, run: RunFolder) -> bool:
    """A run's Jobs are looked for only where the new recipe says that they are."""
    place = {"backend", "namespace"}
    return run.about.get("launched", False) and recipe.model_dump(include=place) != stored.model_dump(include=place)


def _what_is_left(steps: int, run: RunFolder) -> Next:
    checkpoint, ended_at = runfolder.step_of(run.last_checkpoint), run.final_step
    if steps < max(checkpoint, ended_at):
        raise InputError(f"{run} has trained {max(checkpoint, ended_at)} steps, so steps cannot be {steps}.")
    if steps == ended_at and run.has_final:
        return Next.NOTHING
    if checkpoint < ended_at:
        cure = _START_ANEW if run.has_final else "To train it again, give its folder as the recipe, with a new --out."
        raise InputError(f"{run} has lost checkpoint-{ended_at}, and with it the optimiser's state. {cure}")
    return Next.RESUME


def _going_by(recipe: Recipe, stored: Recipe) -> Recipe:
    """The run keeps the names that it knows its copies by. Its replicas may know the model by the new name."""
    kept = _naming_files() - {"model"} if inputs.model_files(recipe) else _naming_files()
    return Recipe(**recipe.model_dump() | stored.model_dump(include=kept))


def _naming_files() -> set[str]:
    return keys_that(Is.PATH | Is.CODE)

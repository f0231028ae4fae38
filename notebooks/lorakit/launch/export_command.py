"""`lorasync export`: a run's adapter as a plain model, which behaves as it did in evaluation."""

from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from ..imports import whole_imports
from ..recipe import Recipe, suggestion
from ..runfolder import RunFolder, names
from ..task.card import export_card
from ..task.lengths import Say
from ..task.modelfile import NoModelfile, modelfile
from ..task.prompting import Prompting
from ..task.replies import stop_tokens
from .task import chat_for


def export(run: str | Path, out: str | Path, *, adapter: str = runfolder.FINAL, say: Say = print) -> Path:
    """Write a folder that transformers, vLLM and Ollama can serve, and return its path.

    `adapter` names a folder of the run, such as `best-adapter`. `out` is a new or empty folder, or
    an earlier export that nobody has changed since. It appears whole, or not at all.
    """
    folder, out = RunFolder(Path(run).expanduser().resolve()), Path(out).expanduser()
    folder.check_copies()
    step = _step_of(folder, adapter)
    recipe, prompting = folder.recipe, Prompting.of(folder)
    if Path(recipe.model_source).is_absolute() and not Path(recipe.model_source).is_dir():
        raise InputError(f"The run's base model was in {recipe.model_source}, which is gone. Put it back there.")

    with whole_imports():  # torch takes seconds, so the quick refusals come first
        from ..task import model_folder
        from ..task.evaluate import load_policy

    with model_folder.replacing(out, recipe.model_source) as new:
        with whole_imports():
            policy, tokenizer = load_policy(recipe.model_source, folder.path / adapter, recipe.model_revision)
        stops = stop_tokens(tokenizer, policy.generation_config)
        base = model_folder.base_folder(recipe.model_source, recipe.model_revision)
        model_folder.write_model(policy, base, new)
        # A run's copy of a model lacks its licence and its card.
        original = Path(recipe.model) if Path(recipe.model).is_absolute() and Path(recipe.model).is_dir() else base
        model_folder.copy_files(original, new, model_folder.LICENCES)

        tokenizer.chat_template = prompting.around(_template_in_use(recipe, tokenizer, stops))
        model_folder.write_template(tokenizer.chat_template, new)
        generation = model_folder.read_json(new / model_folder.GENERATION)
        runfolder.write_json(new / model_folder.GENERATION, prompting.generation_config(generation, stops))

        adds_bos = bool(model_folder.read_json(new / model_folder.TOKENIZER).get("add_bos_token"))
        try:
            if recipe.has_tools:
                raise NoModelfile("Ollama describes tools to a model in its own way")
            runfolder.write_text(new / "Modelfile", modelfile(tokenizer, prompting, stops, recipe.context, adds_bos))
        except NoModelfile as why:
            say(f"There is no Modelfile, since {why}. Serve this model with transformers or vLLM.")
        runfolder.write_text(new / model_folder.CARD, export_card(folder, step, original / model_folder.CARD))

    if prompting.has_an_opening:
        say("Your prompts have messages before the question. They may be private, so they stay out: send them too.")
    say(f"Exported {adapter} to {out}.")
    return out


def _template_in_use(recipe: Recipe, tokenizer: Any, stops: tuple[int, ...]) -> str:
    if not recipe.has_tools:
        return tokenizer.get_chat_template()
    chat = chat_for(recipe, tokenizer, stops)  # training may have swapped the template for one of TRL's
    return chat.tokenizer.get_chat_template(tools=[])


def _step_of(run: RunFolder, adapter: str) -> int | None:
    """The step of one of the run's adapters, if the run has recorded it."""
    steps: dict[Path, int | None] = {each: runfolder.step_of(each) for each in runfolder.checkpoints(run.path)}
    ends = {place: runfolder.step_of(place) for place in run.path.glob("ended-at-[0-9]*")}
    for place, last_step in (ends | {run.path: run.final_step}).items():
        note = place / runfolder.BEST / names.STEP
        steps[place / runfolder.BEST] = int(note.read_text()) if note.exists() else None
        steps[place / runfolder.FINAL] = last_step

    whole = [path for path in steps if all((path / name).exists() for name in runfolder.ADAPTER_FILES)]
    if run.path / adapter in whole:
        return steps[run.path / adapter]
    there = [path.relative_to(run.path).as_posix() for path in whole]
    if not there:
        raise InputError(f"{run} has no adapter yet. Finish the run, or fetch it with `lorasync download`.")
    hint = "" if adapter == runfolder.FINAL else suggestion(adapter, there)
    raise InputError(f"{run} has no {adapter}.{hint} Name one of these with --adapter: {', '.join(there)}.")

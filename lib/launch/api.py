"""What the command line does, as Python calls."""

import itertools
import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import runfolder
from ..errors import InputError
from . import local
from .prepare import check_same_recipe
from .recipe import Recipe
from .services import Vllm, local_plan


def run(
    recipe: Recipe,
    out: str | Path,
    *,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    say: local.Say = print,
) -> Path:
    """Train to the end, resuming if `out` holds an unfinished run of this recipe. Returns the run folder."""
    out = Path(out)
    if runfolder.is_complete(out / runfolder.FINAL):
        check_same_recipe(runfolder.read_run(out)["recipe"], recipe, out)
        say("This run has already finished.")
        return out
    with local.start(recipe, out, say) as running:
        for row in running:
            if on_step:
                on_step(row)
    return out


def plan(recipe: Recipe, out: str | Path = "OUT") -> dict[str, Any]:
    """What would start, and what it would cost. Needs no network or token."""
    try:
        vllm = local.find_vllm(recipe)
    except InputError:
        vllm = Vllm()
    services = local_plan(recipe, Path(out), Path("MIRRORS"), itertools.count(8000), vllm)
    return {"recipe": recipe.model_dump(), "services": [asdict(s) for s in services], "cost": {"per_hour_usd": 0}}


def describe(planned: dict[str, Any]) -> str:
    lines = ["Processes on this machine, at no cost. A run takes free ports in place of these."]
    for service in planned["services"]:
        env = [f"{key}={value}" for key, value in service["env"].items()]
        lines += ["", service["name"], f"  {shlex.join(env + service['command'])}"]
    return "\n".join(lines)

"""How a launch differs from the published set-up, for `plan` to list."""

from ...keys import Is, Recipe, keys_that
from ...presets import PUBLISHED
from .hardware import ATTENTION_KERNEL

_PUBLISHED_KERNEL = f"{ATTENTION_KERNEL}@v1"
_WHATEVER_THE_RECIPE = [
    "TRL is the 1.14.2 release. The published runs used its pull request's branch.",
    (
        "The grader is this kit's. The published one parses answers unboxed: "
        "it accepts 2\\sqrt{5} for 2\\sqrt{3}, and cannot parse 160 of the 1,460 gold answers. "
        "How far that moves the curve is unknown."
    ),
    "The trainer's packages are pinned. The published runs took the newest of their day.",
    "Each replica has its own --seed, so that two cannot return the same samples.",
    "--max-cpu-loras is four times the slots (published: 8), so that no adapter is read again after TRL deleted it.",
    "--enable-prompt-tokens-details is on, so that real cache hits are recorded.",
    "No NCCL fallback is configured. A recipe that would need it is refused.",
    "The proxy is this kit's: it checks each load's policy and carries on without a failed replica.",
    "Training starts with the first replica that is up. The published runs waited for all.",
    "Problems are shuffled by the seed, and those too long for the context are left out.",
    "Only the last keep_checkpoints checkpoints are kept.",
    "A watchdog Job stops the others, and timeouts follow from the spending cap (published: 4 hours).",
]


def differences(recipe: Recipe) -> list[str]:
    """Every way in which this differs from the nearest published run."""
    ours = recipe.model_dump(exclude=keys_that(Is.CHORE))
    if recipe.attention in ("", ATTENTION_KERNEL):
        ours["attention"] = f"{ATTENTION_KERNEL}@v2"  # the branch that transformers 5.27.1 takes, and which moves

    def changes(run: str) -> list[str]:
        theirs = Recipe(**PUBLISHED[run], attention=_PUBLISHED_KERNEL).model_dump()
        return [f"{key} is {ours[key]!r} ({run}: {theirs[key]!r})." for key in ours if ours[key] != theirs[key]]

    return min(map(changes, reversed(PUBLISHED)), key=len) + _WHATEVER_THE_RECIPE

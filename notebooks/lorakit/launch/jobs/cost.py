"""How long a run takes, what it costs, and the timeout that keeps it under its cap. The times are modelled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import InputError
from ...presets import PRESETS
from ...recipe import Recipe
from ...sizes import GB, PUBLISHED_SIZE, ModelSize, size_for
from .hardware import FLAVORS, cache_tokens, check_fit

# US dollars an hour. A launch asks for today's.
PRICES = {"cpu-basic": 0.01} | {name: flavor.usd_per_hour for name, flavor in FLAVORS.items()}
EXPOSED_PORT = 0.01
WATCHDOG_FLAVOR = "cpu-basic"
START_UP_S = 600  # an allowance for pulling images, installing and loading the published model
DOWNLOAD_GB_PER_S = 0.2  # a guess, for what a larger model adds to that
WATCHDOG_EXTRA_S = 600
BILLING_STEP_S = 60

# Fitted to the published runs.
SAMPLE_SHARE = 0.4  # of max_tokens: a sample had about 1,200 tokens, with 3,000 allowed
# A row's fixed time for each layer, and its share of the GPU's peak: 64 short rows took 21.9 s, and 6 packed ones 5.6.
LAYER_OVERHEAD_S, TRAINER_SHARE = 0.0087, 0.3
CHECKPOINTING_FACTOR = 5.6 / 4.6
TOKEN_OVERHEAD_S, BANDWIDTH_SHARE = 0.004, 0.7  # two replicas made 25,000 tokens a second
SYNC_S = 6.2

# Seconds a step: the published step, plus a quarter of the published sync. Runs 3 and 4 report no step, so theirs is
# run 5's plus run 3's wait for rollouts. Run 2 reports no sync, so its is run 1's.
PACES = {
    "run1": 22.9 + 8.5 / 4,
    "run2": 5.9 + 8.5 / 4,
    "run3": 5.4 + 7.6 / 4,
    "run4": 5.4 + 5.8 / 4,
    "run5": 4.8 + 6.2 / 4,
    "run6": 4.8,  # ours, and never run: run 5's step, with no wait for a sync
}
_TELL_THE_RUNS_APART = {"accumulation", "token_budget", "gradient_checkpointing", "reshard_after_forward", "in_flight"}


@dataclass(frozen=True)
class Cost:
    """The bill of one launch, expected and at worst, and the timeouts that bound it."""

    per_hour_usd: float
    expected_minutes: int
    expected_usd: float
    worst_usd: float
    cap_usd: float
    timeout_s: int
    watchdog_timeout_s: int
    step_s: float
    start_up_s: int


def estimate(recipe: Recipe, prices: Mapping[str, float] = PRICES) -> Cost:
    """Raises if the hardware cannot run the recipe, or the cap cannot pay for starting it."""
    check_fit(recipe, prices)
    watchdog = prices[WATCHDOG_FLAVOR]
    replica = prices[recipe.replica_flavor] + EXPOSED_PORT
    per_hour = prices[recipe.trainer_flavor] + recipe.replicas * replica + watchdog
    # The watchdog outlasts the others. Each Job may also be billed a minute past its timeout.
    watchdog_extra_s = recipe.scheduling_timeout_s + WATCHDOG_EXTRA_S
    fixed = watchdog * watchdog_extra_s / 3600
    timeout_s = (int((recipe.max_cost_usd - fixed) / per_hour * 3600 / BILLING_STEP_S) - 1) * BILLING_STEP_S

    more_weights_gb = 2 * max(0, _size(recipe).parameters - PUBLISHED_SIZE.parameters) / GB
    start_up_s = START_UP_S + more_weights_gb / DOWNLOAD_GB_PER_S
    if timeout_s <= start_up_s:
        least = per_hour * (start_up_s + 2 * BILLING_STEP_S) / 3600 + fixed
        raise InputError(f"max_cost_usd={recipe.max_cost_usd:g} would be spent on starting up. It takes ${least:.2f}.")
    step_s = recipe.expected_step_s
    if preset := paced_by(recipe):
        reference = Recipe(**PRESETS[preset])
        step_s = PACES[preset] * _modelled_step_s(recipe) / _modelled_step_s(reference)
    expected_s = start_up_s + recipe.steps * step_s
    return Cost(
        per_hour_usd=round(per_hour, 2),
        expected_minutes=round(expected_s / 60),
        expected_usd=round(per_hour * expected_s / 3600, 2),
        worst_usd=round(per_hour * (timeout_s + BILLING_STEP_S) / 3600 + fixed, 2),
        cap_usd=recipe.max_cost_usd,
        timeout_s=timeout_s,
        watchdog_timeout_s=timeout_s + watchdog_extra_s,
        step_s=round(step_s, 2),
        start_up_s=round(start_up_s),
    )


def paced_by(recipe: Recipe) -> str | None:
    """The preset whose pace is scaled to this recipe. None if the user has set expected_step_s."""
    if recipe.expected_step_s:
        return None
    ours = recipe.model_dump(include=_TELL_THE_RUNS_APART)
    alike = (name for name in PACES if Recipe(**PRESETS[name]).model_dump(include=_TELL_THE_RUNS_APART) == ours)
    return next(alike, "run5")


def check_reaches_a_checkpoint(recipe: Recipe, cost: Cost, done: int) -> None:
    """Or each launch would be cut off with nothing saved, and the next one would pay for the same steps again."""
    needed = min(recipe.checkpoint_every - done % recipe.checkpoint_every, recipe.steps - done)
    step_s = max(cost.step_s, 0.01)
    paid = int((cost.timeout_s - cost.start_up_s) / step_s)
    if paid >= needed:
        return
    lacking_s = (needed - paid) * step_s + BILLING_STEP_S
    enough = math.ceil(recipe.max_cost_usd + cost.per_hour_usd * lacking_s / 3600)
    sooner = f", or set checkpoint_every={paid // 2}" if paid >= 2 and not done else ""
    raise InputError(
        f"max_cost_usd={recipe.max_cost_usd:g} pays for {paid} steps (modelled), and the next checkpoint "
        f"comes after {needed}, so nothing would be saved. Raise max_cost_usd to {enough}{sooner}."
    )


def slowest_rollout_s(recipe: Recipe) -> float:
    """A reply of max_tokens, with its wait for room on a full replica."""
    batch, token_s = _decoding(recipe)
    turns = recipe.in_flight / recipe.replicas / batch
    return recipe.max_tokens * token_s * (1 + SAMPLE_SHARE * (turns - 1))


def _size(recipe: Recipe) -> ModelSize:
    return size_for(recipe) or PUBLISHED_SIZE


def _decoding(recipe: Recipe) -> tuple[float, float]:
    """How many sequences a replica decodes at once, and the seconds that a token of each takes."""
    size, flavor = _size(recipe), FLAVORS[recipe.replica_flavor]
    cached = SAMPLE_SHARE * recipe.max_tokens / 2  # on average a sequence is half written
    room = max(1, cache_tokens(size, flavor) / cached)
    batch = min(recipe.in_flight / recipe.replicas, recipe.max_num_seqs or room, room)
    read_gb = (2 * size.parameters + batch * cached * size.cache_bytes) / GB
    return batch, TOKEN_OVERHEAD_S + read_gb / (BANDWIDTH_SHARE * flavor.gpu.gb_per_s * flavor.gpus)


def _modelled_step_s(recipe: Recipe) -> float:
    """The slower of training and generating a step's tokens, and the step's share of a sync."""
    size, gpu = _size(recipe), FLAVORS[recipe.trainer_flavor].gpu
    sample = SAMPLE_SHARE * recipe.max_tokens
    rank_tokens = recipe.accumulation * (recipe.token_budget or recipe.micro_batch * sample)
    attended = 2 * rank_tokens / recipe.accumulation if recipe.attention == "sdpa" else sample  # it masks a whole row
    token_flops = 6 * (size.parameters + size.layers * size.hidden * attended)
    training = rank_tokens * token_flops / (TRAINER_SHARE * gpu.tflops * 1e12)
    training += recipe.accumulation * size.layers * LAYER_OVERHEAD_S
    if recipe.gradient_checkpointing:
        training *= CHECKPOINTING_FACTOR
    batch, token_s = _decoding(recipe)
    generating = recipe.ranks * rank_tokens * token_s / (batch * recipe.replicas)
    return max(training, generating) + SYNC_S / recipe.sync_every

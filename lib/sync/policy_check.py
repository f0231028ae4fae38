"""The policy check: does a replica really apply the adapter that it says it loaded?

Each replica predicts the next token of a few fixed texts, with the adapter and without. The gap
between the two is the adapter's effect there. Scoring a whole text with `prompt_logprobs` would be
one request, but in a shared batch with LoRA enabled it kills vLLM 0.27.1's CPU engine.
"""

import secrets
from collections.abc import Mapping, Sequence

from .checks import Misconfigured
from .fleet import Fleet, all_of
from .pause import Pause
from .replica import Replica, Trouble, object_with
from .settings import Settings
from .versions import Copy, CopyState, Probe, Version

Scores = Sequence[Sequence[float]]  # each text's top log-probabilities for the next token

TEXTS = ("What is 478+365? 8+5=13, 7+6", "To solve the equation, we first", "The answer is")
TOP_TOKENS = 5
TRIES = 3
PROMPTLY_S = 5.0  # for an idle replica's answer, and for a witness

# A smaller gap may be the batch's rounding. The project's docs/benchmarks.md measures that.
NOISE_FLOAT32 = 1e-4
NOISE_16_BIT = 0.15
IDENTICAL = 1e-5  # the same request in another batch differs by about 1e-6 in float32
MUST_SHOW = 0.01  # no rounding hides an adapter of this `strength`

_Logprobs = object_with("top_logprobs", tuple[dict[str, float | None]])
_Choice = object_with("logprobs", _Logprobs)
_Scored = object_with("choices", tuple[_Choice])  # type: ignore[valid-type]


class Inspector:
    """Probes each new copy, compares it with the version's others, and bars those that lie."""

    def __init__(self, fleet: Fleet, pause: Pause, settings: Settings) -> None:
        self._fleet, self._pause = fleet, pause
        # A probe queues behind the rollouts, and asking again would lose its place.
        self._timeout_s = settings.load_timeout_s / 2
        self._caught: set[Replica] = set()  # barred, and no adapter has had an effect there since

    async def prepare(self, replica: Replica) -> None:
        """Note how the base model answers while the replica has no rollouts."""
        try:
            if not replica.rollouts:
                replica.idle_base = await _scores(replica, replica.base_model, PROMPTLY_S)
        except Trouble as trouble:
            if trouble.status == 400:
                cure = f"Give it --max-logprobs {TOP_TOKENS} or more, or turn the policy check off"
                raise Misconfigured(f"refuses {trouble}. {cure}") from None
            raise

    async def check(self, version: Version, replica: Replica, copy: Copy) -> None:
        """May bar this copy, or one that it is a witness against. Raises Trouble if unanswered."""
        await self._fleet.until(lambda: not (self._pause.active and replica.paused), None)
        dtype = str(self._fleet.info[replica].get("model_config", "dtype"))
        copy.probe = await probe(replica, version.model, dtype, self._timeout_s)
        self._fleet.changed()
        probes = _probes(version)
        for suspect, reason in judge(probes).items():
            if probes[suspect].gap == 0:
                self._bar(version, suspect, reason)
            else:
                warning = f"with {version.name} {reason}"
                self._fleet.event("warning", suspect, name=version.name, warning=warning)
        if copy.probe.gap > 0:
            self._caught.discard(replica)
        elif copy.probe.inert and version.strength > MUST_SHOW:
            fact = "answers exactly as the base model, though the adapter is trained"
            cause = "Its tensors' names may not match the served model"
            self._bar(version, replica, f"{fact}. {cause}")
        else:
            await self._hear_the_others(version, replica)

    async def _hear_the_others(self, version: Version, replica: Replica) -> None:
        """The adapter has no effect here, so either it is untrained or the replica lies."""

        def all_probed() -> bool:
            return _probes(version).keys() >= set(version.replicas_in(CopyState.CHECKING))

        await self._fleet.until(all_probed, PROMPTLY_S)
        # One caught before needs no new witness: barring it made the others busy, and slow.
        no_effect = {other for other, found in _probes(version).items() if found.gap == 0}
        if no_effect <= self._caught:
            self._bar(version, replica, "again answers exactly as the base model")

    def _bar(self, version: Version, replica: Replica, reason: str) -> None:
        self._caught.add(replica)
        copy = version.copies[replica]
        if copy.state != CopyState.BARRED:
            copy.become(CopyState.BARRED, reason)
            replica.interrupt(version.name)
            warning = f"with {version.name} {reason}. It gets none of that version's rollouts."
            self._fleet.event("barred", replica, name=version.name, warning=warning)


def _probes(version: Version) -> dict[Replica, Probe]:
    return {replica: copy.probe for replica, copy in version.copies.items() if copy.probe}


async def _scores(replica: Replica, model: str, timeout_s: float) -> Scores:
    return await all_of(_score(replica, model, text, timeout_s) for text in TEXTS)


async def probe(replica: Replica, name: str, dtype: str, timeout_s: float) -> Probe:
    noise = NOISE_FLOAT32 if dtype.endswith("float32") else NOISE_16_BIT
    models, apart = (name, replica.base_model), False
    for _ in range(TRIES):
        if apart:
            adapted, base = [await _scores(replica, model, timeout_s) for model in models]
        else:  # the two then tend to share a batch, and so its rounding
            adapted, base = await all_of(_scores(replica, model, timeout_s) for model in models)
        measured = _measure(replica, adapted, base, noise)
        apart = measured.doubtful and measured.gap > noise  # the base model got the adapter too
        may_be_rounding = 0 < measured.gap <= noise
        if not (apart or may_be_rounding):
            break
    return measured


def _measure(replica: Replica, adapted: Scores, base: Scores, noise: float) -> Probe:
    idle_base = replica.idle_base or base
    from_idle = gap(adapted, idle_base)
    from_either = min(from_idle, gap(adapted, base))
    # In a mixed batch, vLLM 0.27.1's CPU build gives the base model the adapter in its last slot.
    # Two base answers that disagree mean either that, or more rounding than the floor allows for.
    effect = from_idle if gap(base, idle_base) > noise else from_either
    inert = replica.idle_base is not None and from_idle <= IDENTICAL
    return Probe(effect if effect > IDENTICAL else 0.0, noise, from_either <= noise, inert)


def gap(adapted: Scores, base: Scores) -> float:
    """Compares the likeliest tokens by rank, which needs no agreement on which they are."""
    differences = []
    for ours, theirs in zip(adapted, base, strict=True):
        by_rank = zip(sorted(ours, reverse=True), sorted(theirs, reverse=True), strict=False)
        differences += [abs(a - b) for a, b in by_rank]
    return sum(differences) / max(len(differences), 1)


async def _score(replica: Replica, model: str, text: str, timeout_s: float) -> list[float]:
    body = {
        "model": model,
        "prompt": text,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": TOP_TOKENS,
        "cache_salt": secrets.token_hex(8),  # a cache hit would round differently
        "return_tokens_as_token_ids": True,  # two tokens can have one spelling
    }
    try:
        scored = await replica.ask("POST", "/v1/completions", _Scored, body=body, timeout=timeout_s)
    except Trouble as trouble:
        raise Trouble(f"the policy check's {trouble}", trouble.status) from trouble
    top = scored.choices[0].logprobs.top_logprobs[0].values()
    return [float("nan") if each is None else each for each in top]  # a diverged adapter gives null


def judge(probes: Mapping[Replica, Probe]) -> dict[Replica, str]:
    """Each suspect, and why. One witness is enough, so two replicas need no majority."""
    witnesses = [key for key, own in probes.items() if own.gap > own.noise and not own.doubtful]
    if not witnesses:
        return {}  # an untrained adapter is the base model everywhere
    witness = max(witnesses, key=lambda key: probes[key].gap - probes[key].noise)
    effect = probes[witness].gap
    elsewhere = f"while on {witness} it moves log-probabilities by {effect:.2g}"
    reasons = {}
    for key, own in probes.items():
        if own.gap == 0:
            reasons[key] = f"answers exactly as the base model, {elsewhere}"
        elif effect - own.gap > max(effect / 2, own.noise):
            reasons[key] = f"differs from the base model by only {own.gap:.2g}, {elsewhere}"
    return reasons

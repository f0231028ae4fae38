"""What a report says about a run, most urgent first. The text and the page both show these."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import pandas as pd

from ..task.chat import BROKEN_OFF
from .diagnosis import diagnose
from .learning import RECENT_STEPS, Finding, _other_task, equal_rewards, policy_mismatch, reproduces
from .runs import Run

Tone = Literal["good", "bad", "plain"]
_SOME_CUT_OFF, _MANY_CUT_OFF = 0.1, 0.25  # of the replies


class Verdict(NamedTuple):
    """A question's short answer, the sentences behind it, and what to do about it."""

    question: str
    answer: str
    reasons: list[str]
    tone: Tone = "plain"
    next: str = ""

    def __str__(self) -> str:
        lines = [f"{self.question}: {self.answer}", *(f"  - {reason}" for reason in self.reasons)]
        return "\n".join(map(_printable, [*lines, f"  Next: {self.next}"] if self.next else lines))


def _printable(line: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def verdicts(run: Run, *, published_task: bool = False) -> list[Verdict]:
    equal = equal_rewards(run)
    found = [_reward(run, equal), _cut_off(run), _held_out(run)]
    found.append(_answer("Policy mismatch", policy_mismatch(run), {"yes": "bad", "suspected": "bad", "no": "good"}))
    if equal.verdict == "yes":  # a faster run would learn no more
        found.insert(0, Verdict("Nothing to learn from", "every group has equal rewards", [equal.reason], "bad"))
    else:
        speed = diagnose(run)
        found.append(Verdict("Bottleneck", speed.verdict, speed._reasons(), next=speed.next))
    found += _mishaps(run)
    if published_task or not _other_task(run):
        tones: dict[str, Tone] = {"yes": "good", "so far": "good", "no": "bad"}
        found.append(_answer("Reproduces the published curve", reproduces(run, published_task=published_task), tones))
    return sorted(filter(None, found), key=lambda verdict: verdict.tone != "bad")


def _answer(question: str, finding: Finding, tones: dict[str, Tone]) -> Verdict:
    return Verdict(question, finding.verdict, [finding.reason], tones.get(finding.verdict, "plain"))


def _ends(values: pd.Series) -> tuple[float, float]:
    steps = max(3, len(values) // 10) if len(values) >= 6 else 1
    return values.head(steps).mean(), values.tail(steps).mean()


def _reward(run: Run, equal: Finding) -> Verdict | None:
    if run.series("reward").empty:
        return None
    reasons = ["These are the means of the first and the last tenth of the steps, or of three in a short run."]
    # Release 0.2 logged `boxed` under its class's name, so a resumed run may have both.
    columns = run.metrics.filter(regex="^rewards/").rename(columns={"rewards/BoxedReward": "rewards/boxed"})
    each = columns.T.groupby(level=0, sort=False).first()
    for name, values in each.iterrows() if len(each) > 1 else []:
        first, last = _ends(values.dropna())
        reasons.append(f"`{name.removeprefix('rewards/')}` went from {first:.3f} to {last:.3f}, unweighted.")
    first, last = _ends(run.series("reward"))
    reasons += [equal.reason] if equal.verdict == "no" else []
    return Verdict("Reward", f"{first:.3f} to {last:.3f}", reasons)


def _cut_off(run: Run) -> Verdict | None:
    shares = run.series("completions/clipped_ratio")
    early, late = shares.head(RECENT_STEPS).mean(), shares.tail(RECENT_STEPS).mean()
    if shares.empty or (late < _SOME_CUT_OFF and early <= _MANY_CUT_OFF):
        return None
    limit = f"max_tokens={run.recipe['max_tokens']}" if "max_tokens" in run.recipe else "max_tokens"
    shown = f"{late:.0%} of the latest replies stopped at {limit}, perhaps short of their answer"
    advice = "raise max_tokens, and context with it, unless you want the model to learn to be brief."
    tone: Tone = "bad" if late > _MANY_CUT_OFF else "plain"
    return Verdict("Replies cut off", f"{late:.0%} at {limit}", [f"{shown}, and {early:.0%} early on."], tone, advice)


def _held_out_scores(run: Run) -> pd.DataFrame:
    scores = run.evaluations.reindex(columns=["step", "reward", "reward_se"]).astype(float)
    return scores.dropna(subset="reward").sort_values("step")


def _held_out(run: Run) -> Verdict | None:
    scores = _held_out_scores(run)
    if scores.empty:
        return None

    def told(row: pd.Series) -> str:
        error = f" ± {row.reward_se:.3f}" if row.reward_se >= 0 else ""
        return f"{row.reward:.3f}{error} at step {row.step:.0f}"

    first, last, best = scores.iloc[0], scores.iloc[-1], scores.loc[scores.reward.idxmax()]
    if len(scores) == 1:
        return Verdict("Held-out score", f"{last.reward:.3f}", [f"The one evaluation gave {told(last)}."])
    reasons = [f"It was {told(first)} and {told(last)}. Each ± is a standard error over problems."]
    reasons += [f"The best was {told(best)}."] if best.reward > last.reward else []
    verdict = Verdict("Held-out score", f"{first.reward:.3f} to {last.reward:.3f}", reasons)
    # The best of many scores is partly the luckiest, so a fall from it must be the wider.
    error = math.hypot(*scores.reward_se.fillna(0)[[best.name, last.name]])
    if first.reward - last.reward > error / 2 or best.reward - last.reward > 2 * error:
        advice = "read the late rollouts for a gamed reward, and try a lower learning_rate."
        return verdict._replace(answer=f"{verdict.answer}, falling", tone="bad", next=advice)
    return verdict


def _mishaps(run: Run) -> Iterator[Verdict]:
    events = run.events.reindex(columns=["event", "replica", "rollouts"])
    counts = events[events.event == "abandoned"].groupby("replica").rollouts.sum()
    if counts.sum():
        where = ", ".join(f"{count:,.0f} on replica {replica:.0f}" for replica, count in counts.items())
        reason = f"The proxy gave up on {where}. Their tokens were wasted, and sampling again favours short replies."
        yield Verdict("Abandoned rollouts", f"{counts.sum():,.0f}", [reason], next="see why in logs/proxy.log.")
    if failures := run.series("reward/grader_failures_total").sum():
        yield Verdict("Grader failures", f"{failures:,.0f}", ["Each of these replies scored 0, right or wrong."])
    endings = {why: run.series(f"rollout/ended_by_{ending}_total").sum() for ending, why in BROKEN_OFF.items()}
    if reasons := [f"{count:,.0f} ended because {why}." for why, count in endings.items() if count]:
        total = sum(endings.values())
        yield Verdict("Broken-off rollouts", f"{total:,.0f}", reasons, next="read them in rollouts.jsonl.")

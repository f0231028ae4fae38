"""What a report says about a run, most urgent first. The text and the page both show these."""

from typing import Literal, NamedTuple

from ..task.chat import BROKEN_OFF
from .diagnosis import diagnose
from .learning import equal_rewards, policy_mismatch, reproduces
from .runs import Run

Tone = Literal["good", "bad", "plain"]


class Verdict(NamedTuple):
    """A question's short answer, the sentences behind it, and what to do about it."""

    question: str
    answer: str
    reasons: list[str]
    tone: Tone = "plain"
    next: str = ""

    def __str__(self) -> str:
        lines = [f"{self.question}: {self.answer}", *(f"  - {reason}" for reason in self.reasons)]
        return "\n".join([*lines, f"  Next: {self.next}"] if self.next else lines)


def verdicts(run: Run, *, published_task: bool = False) -> list[Verdict]:
    equal, mismatch = equal_rewards(run), policy_mismatch(run)
    published = reproduces(run, published_task=published_task)
    mismatch_tones: dict[str, Tone] = {"yes": "bad", "suspected": "bad", "no": "good"}
    published_tones: dict[str, Tone] = {"yes": "good", "so far": "good", "no": "bad"}
    found = [
        _reward(run),
        _held_out(run),
        Verdict("Policy mismatch", mismatch.verdict, [mismatch.reason], mismatch_tones.get(mismatch.verdict, "plain")),
        None if equal.verdict == "yes" else _bottleneck(run),  # a faster run would learn no more
        _abandoned(run),
        _grader_failures(run),
        _broken_off(run),
        Verdict(
            "Reproduces the published curve",
            published.verdict,
            [published.reason],
            published_tones.get(published.verdict, "plain"),
        ),
    ]
    if equal.verdict == "yes":
        found.insert(0, Verdict("Nothing to learn from", "every group has equal rewards", [equal.reason], "bad"))
    return sorted(filter(None, found), key=lambda verdict: verdict.tone != "bad")


def _reward(run: Run) -> Verdict | None:
    rewards = run.series("reward")
    if rewards.empty:
        return None
    tenth = max(1, len(rewards) // 10)
    first, last = rewards.head(tenth).mean(), rewards.tail(tenth).mean()
    reasons = ["These are the means of the first and the last tenth of the steps."]
    if (equal := equal_rewards(run)).verdict == "no":
        reasons.append(equal.reason)
    return Verdict("Reward", f"{first:.3f} to {last:.3f}", reasons)


def _held_out(run: Run) -> Verdict | None:
    scores = run.evaluations.reindex(columns=["step", "reward", "reward_se"]).astype(float).dropna(subset="reward")
    if scores.empty:
        return None

    def score(label: int) -> str:
        step, reward, error = scores.loc[label]
        return f"{reward:.3f}" + (f" ± {error:.3f}" if error >= 0 else "") + f" at step {step:.0f}"

    first, last, best = scores.step.idxmin(), scores.step.idxmax(), scores.reward.idxmax()
    if first == last:
        return Verdict("Held-out score", f"{scores.reward[last]:.3f}", [f"The one evaluation gave {score(last)}."])
    reasons = [f"It was {score(first)} and {score(last)}. Each ± is a standard error over problems."]
    if scores.reward[best] > scores.reward[last]:
        reasons.append(f"The best was {score(best)}.")
    return Verdict("Held-out score", f"{scores.reward[first]:.3f} to {scores.reward[last]:.3f}", reasons)


def _bottleneck(run: Run) -> Verdict:
    found = diagnose(run)
    reasons = [*found.evidence, *(f"Not in the records: {what}." for what in found.missing)]
    return Verdict("Bottleneck", found.verdict, reasons, next=found.next)


def _abandoned(run: Run) -> Verdict | None:
    events = run.events.reindex(columns=["event", "replica", "rollouts"])
    counts = events[events.event == "abandoned"].groupby("replica").rollouts.sum()
    if not counts.sum():
        return None
    where = ", ".join(f"{count:,.0f} on replica {replica:.0f}" for replica, count in counts.items())
    reason = f"The proxy gave up on {where}. Their tokens were wasted, and sampling again favours short replies."
    return Verdict("Abandoned rollouts", f"{counts.sum():,.0f}", [reason], next="see why in logs/proxy.log.")


def _grader_failures(run: Run) -> Verdict | None:
    failures = run.series("reward/grader_failures_total").sum()
    if not failures:
        return None
    return Verdict("Grader failures", f"{failures:,.0f}", ["Each of these replies scored 0, right or wrong."])


def _broken_off(run: Run) -> Verdict | None:
    counts = {why: run.series(f"rollout/ended_by_{ending}_total").sum() for ending, why in BROKEN_OFF.items()}
    reasons = [f"{count:,.0f} ended because {why}." for why, count in counts.items() if count]
    if not reasons:
        return None
    return Verdict("Broken-off rollouts", f"{sum(counts.values()):,.0f}", reasons, next="read them in rollouts.jsonl.")

"""What a report says about one run, most urgent first."""

from collections.abc import Iterator

from ..task.chat import BROKEN_OFF
from .averages import CUT_OFF, LENGTH, ROLLOUTS, Stretch, beside, ends
from .diagnosis import diagnose
from .held_out import scores
from .learning import Finding, equal_rewards, other_task, policy_mismatch, reproduces
from .progress import doubts_about_scores, held_out_verdict
from .replies import hidden_failures
from .runs import Run
from .verdict import Tone, Verdict

# Of the replies
SOME_CUT_OFF = 0.1
MANY_CUT_OFF = 0.25


def verdicts(run: Run, *, published_task: bool = False) -> list[Verdict]:
    equal = equal_rewards(run)
    found: list[Verdict | None] = [*hidden_failures(run)]
    if equal.verdict == "yes":
        found.append(Verdict("Nothing to learn from", "every group has equal rewards", [equal.reason], "bad"))
    found += doubts_about_scores(run)
    found += [_reward(run, equal), _cut_off(run), held_out_verdict(scores(run), run.last_step), _mismatch(run)]
    if equal.verdict != "yes":  # or a faster run would learn no more
        found.append(_bottleneck(run))
    found += _mishaps(run)
    if published_task or not other_task(run):
        found.append(_reproduction(run, published_task))
    return sorted(filter(None, found), key=lambda verdict: verdict.tone != "bad")


def _reward(run: Run, equal: Finding) -> Verdict | None:
    stretches = ends(run.metrics, "reward")
    if not stretches:
        return None
    early, late = stretches
    if early == late:
        return Verdict("Reward", f"{late.mean:.3f}", [f"This is the mean of {late.steps}."])
    reasons = [f"These are the means of {early.steps} and of {late.steps}."]
    for stretch in stretches:
        if share := _share_unscored(run, stretch):
            reasons.append(f"In {stretch.steps}, {share:.0%} of the rollouts got no reward, and are left out.")
    terms = list(run.metrics.filter(regex="^rewards/"))
    for name in terms if len(terms) > 1 else []:
        if term := beside(run.metrics, name, stretches):
            change = f"went from {term[0].mean:.3f} to {term[1].mean:.3f}"
            reasons.append(f"`{name.removeprefix('rewards/')}` {change}, before its weight.")
    if lengths := beside(run.metrics, LENGTH, stretches):
        reasons.append(f"A reply's mean length went from {lengths[0].mean:.1f} to {lengths[1].mean:.1f} tokens.")
    reasons += _how_counted(run, LENGTH)
    if equal.verdict == "no":
        reasons.append(equal.reason)
    return Verdict("Reward", f"{early.mean:.3f} to {late.mean:.3f}", reasons)


def _share_unscored(run: Run, stretch: Stretch) -> float:
    rows = run.metrics.loc[stretch.first : stretch.last]
    rollouts, scored = rows.reindex(columns=[ROLLOUTS, "count/reward"]).dropna().sum()
    return 1 - scored / rollouts if rollouts else 0.0


def _cut_off(run: Run) -> Verdict | None:
    stretches = ends(run.metrics, CUT_OFF)
    if not stretches:
        return None
    early, late = stretches
    if late.mean < SOME_CUT_OFF and early.mean <= MANY_CUT_OFF:
        return None
    limit = f"max_tokens={run.recipe['max_tokens']}" if "max_tokens" in run.recipe else "max_tokens"
    reasons = [f"In {late.steps}, {late.mean:.0%} of the replies stopped at {limit}, perhaps short of their answer."]
    if early != late:
        reasons.append(f"In {early.steps} it was {early.mean:.0%}.")
    reasons += _how_counted(run, CUT_OFF)
    tone: Tone = "bad" if late.mean > MANY_CUT_OFF else "plain"
    advice = "raise max_tokens, and context with it, unless you want the model to learn to be brief."
    if late.mean < SOME_CUT_OFF:
        advice = ""
    return Verdict("Replies cut off", f"{late.mean:.0%} at {limit}", reasons, tone, advice)


def _how_counted(run: Run, name: str) -> list[str]:
    if run.series(name).index.difference(run.series(ROLLOUTS).index).empty:
        return []
    return ["These figures are approximate: this log may count a reply some steps before the one that used it."]


def _mismatch(run: Run) -> Verdict:
    tones: dict[str, Tone] = {"yes": "bad", "suspected": "bad", "no": "good"}
    answer, reason = policy_mismatch(run)
    return Verdict("Policy mismatch", answer, [reason], tones.get(answer, "plain"))


def _bottleneck(run: Run) -> Verdict:
    found = diagnose(run)
    return Verdict("Bottleneck", found.verdict, found.reasons, next=found.next)


def _reproduction(run: Run, published_task: bool) -> Verdict:
    tones: dict[str, Tone] = {"yes": "good", "so far": "good", "no": "bad"}
    answer, reason = reproduces(run, published_task=published_task)
    return Verdict("Reproduces the published curve", answer, [reason], tones.get(answer, "plain"))


def _mishaps(run: Run) -> Iterator[Verdict]:
    events = run.events.reindex(columns=["event", "replica", "rollouts"])
    abandoned = events[events.event == "abandoned"].groupby("replica").rollouts.sum()
    if abandoned.sum():
        where = ", ".join(f"{count:,.0f} on replica {replica:.0f}" for replica, count in abandoned.items())
        reason = f"The proxy gave up on {where}. Their tokens were wasted, and sampling again favours short replies."
        yield Verdict("Abandoned rollouts", f"{abandoned.sum():,.0f}", [reason], next="see why in logs/proxy.log.")

    if failures := run.series("reward/grader_failures_total").sum():
        yield Verdict("Grader failures", f"{failures:,.0f}", ["Each of these replies scored 0, right or wrong."])

    broken_off = {why: run.series(f"rollout/ended_by_{ending}_total").sum() for ending, why in BROKEN_OFF.items()}
    if total := sum(broken_off.values()):
        reasons = [f"{count:,.0f} ended because {why}." for why, count in broken_off.items() if count]
        yield Verdict("Broken-off rollouts", f"{total:,.0f}", reasons, next="read them in rollouts.jsonl.")

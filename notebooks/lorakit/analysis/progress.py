"""What a report says about one run's held-out scores: whether they can be trusted, and whether they really moved."""

from collections.abc import Iterator

from .held_out import Score, lacks_its_last_score, scores
from .noise import UNPAIRED, CannotTell, difference
from .runs import Run
from .verdict import Verdict

# A fall from the best score is a second look at the same run, so it gets only a small part of the chance of error.
SECOND_LOOK = 5


def doubts_about_scores(run: Run) -> Iterator[Verdict]:
    if lacks_its_last_score(run):
        reason = f"The evaluation of step {run.last_step} failed, or has not ended. No earlier score stands in for it."
        advice = "if the run failed, give its command again. `lorasync eval` also scores it."
        yield Verdict("Last evaluation", "missing", [reason], "bad", advice)

    if unreliable := [score for score in scores(run) if not score.reliable]:
        steps = ", ".join(str(score.step) for score in unreliable)
        where = f"at step {steps}" if len(unreliable) == 1 else f"at steps {steps}"
        reason = "A reward gave None for most of the replies. Such a score decides nothing in this report."
        yield Verdict("Mostly unscored evaluation", where, [reason], "bad", "find out why the reward gives None.")

    if shared := run.about.get("held_out", {}).get("also_in_training"):
        reason = "They were among the training problems too, so the held-out score may flatter the model."
        advice = "score the run on other problems, with `lorasync eval --dataset`."
        yield Verdict("Held-out problems that were not held out", f"{shared:,}", [reason], "bad", advice)


def held_out_verdict(all_scores: list[Score], last_step: int) -> Verdict | None:
    """The first reliable score against the last."""
    reliable = [score for score in all_scores if score.reliable]
    if not reliable:
        return None
    first, last = reliable[0], reliable[-1]
    if first is last:
        answer, reasons = f"{last.reward:.3f}", [f"The one evaluation that counts gave {last}."]
    else:
        answer, reasons = f"{first.reward:.3f} to {last.reward:.3f}", [f"It was {first}, and {last}."]
    if first.error is not None or last.error is not None:
        reasons[0] += " A ± is a standard error over problems."
    if last.step < last_step:
        answer += f" at step {last.step} of {last_step}"
    if last.unscored:
        reasons.append(f"At step {last.step}, {last.unscored:.0%} of the replies got no reward, and are left out.")
    if last.solved is not None and f"{last.solved:.3f}" != f"{last.reward:.3f}":
        reasons.append(f"At step {last.step}, {last.solved:.1%} of the replies were solved.")
    verdict = Verdict("Held-out score", answer, reasons)
    return verdict if first is last else _with_its_trend(verdict, reliable)


def _with_its_trend(verdict: Verdict, reliable: list[Score]) -> Verdict:
    first, last = reliable[0], reliable[-1]
    reasons = list(verdict.reasons)
    try:
        change = difference([last], [first])
    except CannotTell as reason:
        reasons.append(f"Whether that change is real is unknown, because {reason}.")
        return verdict._replace(reasons=reasons)

    reasons.append(change.judged(f"On the same {change.problems:,} problems it changed by {change.mean:+.3f}"))
    if not change.paired:
        reasons.append(UNPAIRED)
    reasons.append("This is one seed, which cannot show where another would end.")
    is_falling = change.is_real and change.mean < 0
    best = max(reversed(reliable), key=lambda score: score.reward or 0)
    if best is not last and best is not first:
        past_its_best = _has_fallen(best, last, len(reliable))
        is_falling |= past_its_best
        reasons.append(f"The best was {best}. The fall since then {'is real' if past_its_best else 'may be noise'}.")

    if is_falling:
        advice = "read the late rollouts for a gamed reward, and try a lower learning_rate."
        return Verdict(verdict.question, f"{verdict.answer}, falling", reasons, "bad", advice)
    trend = "a real rise" if change.is_real else "within noise"
    return Verdict(verdict.question, f"{verdict.answer}, {trend}", reasons)


def _has_fallen(best: Score, last: Score, evaluations: int) -> bool:
    """The best of many scores is partly the luckiest, so a fall from it must be the wider."""
    try:
        fall = difference([best], [last], comparisons=SECOND_LOOK * (evaluations - 2))
    except CannotTell:
        return False
    return fall.is_real and fall.mean > 0

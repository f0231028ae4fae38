"""What a rising reward can hide, read from the replies at a run's end: nothing solved, or one reply to all."""

from collections import Counter, defaultdict, deque
from statistics import fmean
from typing import Any

from .. import runfolder
from ..task.scores import SOLVED
from .averages import ends
from .held_out import final_score
from .runs import Run
from .verdict import Verdict

NEXT_TO_NOTHING = 0.02  # of the replies are solved
NEARLY_ALL = 0.8  # of the replies are the same
LEAST_PROMPTS = 4
MOST_ROLLOUTS = 2000

Rollout = dict[str, Any]


def hidden_failures(run: Run) -> list[Verdict]:
    late = _late_rollouts(run)
    found = [_nothing_solved(run, late), _one_reply(run, late)]
    return [verdict for verdict in found if verdict]


def _late_rollouts(run: Run) -> list[Rollout]:
    stretches = ends(run.metrics, "reward")
    first = stretches[1].first if stretches else run.last_step
    rows = (row for row in run.rows(runfolder.ROLLOUTS) if row["step"] >= first)
    return list(deque(rows, MOST_ROLLOUTS))


def _nothing_solved(run: Run, late: list[Rollout]) -> Verdict | None:
    final = final_score(run)
    scored = [row for row in late if row.get("reward") is not None]
    if final and final.solved is not None:
        share, replies = final.solved, f"the held-out replies at step {final.step}"
    elif scored:
        share = fmean(_is_solved(row, run.recipe.get("solved_by", "")) for row in scored)
        replies = f"the {len(scored):,} recorded replies since step {scored[0]['step']}"
    else:
        return None
    if share > NEXT_TO_NOTHING:
        return None

    reasons = []
    if stretches := ends(run.metrics, "reward"):
        early, end = stretches
        is_a_sum = len(run.metrics.filter(regex="^rewards/").columns) > 1
        if end.mean < 0 and not is_a_sum:  # a penalty alone has no right answer
            return None
        if end.mean > max(early.mean, 0) + share:
            reasons.append(f"The reward rose from {early.mean:.3f} to {end.mean:.3f}, but that is partial credit.")
    reasons.append(f"A reply is solved if the first reward, or the one that `solved_by` names, gives {SOLVED} or more.")
    question = "Almost nothing is solved" if share else "Nothing is solved"
    advice = "read the late rollouts to see what earns the reward. Pay less for that, or add easier problems."
    return Verdict(question, f"{share:.1%} of {replies}", reasons, "bad", advice)


def _is_solved(rollout: Rollout, solved_by: str) -> bool:
    if rollout.get("right") is not None:
        return bool(rollout["right"])
    judges = (rollout.get("rewards") or {}) | {"total": rollout["reward"]}
    first = next(iter(judges.values()))
    return (judges.get(solved_by, first) or 0) >= SOLVED


def _one_reply(run: Run, late: list[Rollout]) -> Verdict | None:
    held_out = [row for row in run.rows(runfolder.EVAL_ROLLOUTS) if row["step"] >= run.last_step]
    if all(row.get("right") for row in held_out):  # they are the file's first few, which may all want one answer
        held_out = []
    for rows, kind in ((late, "training"), (held_out, "held-out")):
        prompts = {str(row.get("prompt")) for row in rows}
        if len(prompts) < LEAST_PROMPTS:
            continue
        reply, count = Counter(map(_text, rows)).most_common(1)[0]
        if _is_given_whatever_is_asked(reply, rows):
            shown = f"“{reply}”" if len(reply) <= 60 else f"“{reply[:60]}…”"
            reason = f"It is {count:,} of the {len(rows):,} latest {kind} replies, to {len(prompts):,} prompts."
            advice = "make sure that the reward does not pay for that reply, and try a lower learning_rate."
            return Verdict("One reply to every prompt", shown, [reason], "bad", advice)
    return None


def _is_given_whatever_is_asked(reply: str, rows: list[Rollout]) -> bool:
    """Each expected answer counts once. Where nine answers in ten are "no", a model that is right mostly says so."""
    by_answer = defaultdict(list)
    for row in rows:
        wanted = row.get("answer", row.get("prompt"))
        by_answer[str(wanted)].append(_text(row) == reply)
    return len(by_answer) > 1 and fmean(map(fmean, by_answer.values())) >= NEARLY_ALL


def _text(rollout: Rollout) -> str:
    return str(rollout.get("completion", "")).strip()

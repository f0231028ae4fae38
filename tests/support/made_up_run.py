"""A run folder of any size with invented records, for the report."""

import random
from statistics import fmean, stdev

from lorakit import runfolder
from lorakit.recipe import Recipe


def made_up_run(out, steps=40, groups=2, size=4, reply_bytes=0, routed=4, eval_every=10, **settings):
    """The reward rises from 0.2 to 0.9. A step keeps `groups` groups, half of all, and `routed` routing rows."""
    rng = random.Random(settings.get("seed", 0))
    padding = ("Let us think about $\\frac{a}{b} < c$ once more.\n" * reply_bytes)[:reply_bytes]

    def reply(a, chance):
        right = rng.random() < chance
        return {
            "prompt": f"<|im_start|>user\nWhat is {a} + 11?<|im_end|>\n<|im_start|>assistant\n",
            "answer": str(a + 11),
            "completion": f"{padding}It is \\boxed{{{a + 11}}}" if right else f"{padding}I am not sure",
            "reward": float(right),
            "replica": a % 2,
            "finish_reason": "stop" if right else "length",
            "tokens": 12,
        }

    runfolder.write_json(out / runfolder.RUN, {"format": 1, "recipe": Recipe(steps=steps, **settings).model_dump()})
    runfolder.append_rows(out / "sync.jsonl", [{"event": "published", "name": "v1"}])
    for step in range(steps + 1):
        chance = 0.2 + 0.7 * step / steps
        if step % eval_every == 0:
            scores = {"reward": chance, "reward_se": 0.04, "pass@1": chance, "pass@2": 1 - (1 - chance) ** 2}
            runfolder.append_rows(out / runfolder.EVAL, [{"step": step, **scores, "length": 12, "cut_off": 1 - chance}])
            tries = [{"step": step, "problem": a, **reply(a, chance)} for a in range(4) for _ in range(4)]
            runfolder.append_rows(out / runfolder.EVAL_ROLLOUTS, tries)
        if step == 0:
            continue
        rollouts = [
            {"step": step, "group": group, **reply(step * groups + group, chance), "advantage": 0.5, "version": step}
            for group in range(groups)
            for _ in range(size)
        ]
        runfolder.append_rows(out / runfolder.ROLLOUTS, rollouts)
        route = {"model": f"trl-policy-v{step}", "decision": "affinity", "tries": 1, "status": 200, "seconds": 1.5}
        route |= {"prompt_tokens": 135, "cached_tokens": 128, "completion_tokens": 1000, "time": float(step)}
        runfolder.append_rows(out / "routing.jsonl", [route | {"replica": row % 2} for row in range(routed)])
        metrics = {"reward": sum(row["reward"] for row in rollouts) / len(rollouts), "reward_std": 0.4}
        metrics |= {"batch/groups_per_step": 2 * groups, "count/rollouts": 2 * len(rollouts)}
        metrics |= {"kl": rng.uniform(1e-4, 2e-4), "completions/mean_length": 12, "sample/staleness_mean": 2}
        metrics |= {"perf/step_s": 1.2, "perf/fwd_bwd_s": 1, "perf/rollout_wait_s": 0.01, "perf/weight_sync_s": 0.1}
        runfolder.append_rows(out / runfolder.METRICS, [{"step": step, **metrics}])
    return out


def evaluation(step, per_problem, **fields):
    """A row of eval.jsonl, for one try at each problem."""
    scored = [reward for reward in per_problem if reward is not None]
    return {
        "step": step,
        "reward": fmean(scored),
        "reward_se": stdev(scored) / len(scored) ** 0.5 if len(scored) > 1 else None,
        "pass@1": sum(reward >= 0.5 for reward in scored) / len(per_problem),
        "unscored": 1 - len(scored) / len(per_problem),
        "reliable": len(scored) >= len(per_problem) / 2,
        "problems": len(per_problem),
        "samples": 1,
        "per_problem": per_problem,
        **fields,
    }


def solving(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def scored_run(out, final, steps=4, start=None, problems=("1 + 1", "2 + 2"), **settings):
    """A finished run with its own copies of its problems. `final` has each held-out problem's last score."""
    made_up_run(out, steps, **{"eval_dataset": "toy"} | settings)
    rows = [evaluation(0, start or solving(20))] + ([evaluation(steps, final)] if final else [])
    replace_rows(out / runfolder.EVAL, rows)
    for file in (runfolder.PROBLEMS, runfolder.EVAL_PROBLEMS):
        replace_problems(out / file, problems, settings.get("system_prompt"))
    return out


def replace_problems(file, problems, system_prompt=None):
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    replace_rows(file, [{"prompt": [*system, {"role": "user", "content": text}]} for text in problems])


def replace_rows(file, rows):
    file.write_text(runfolder.as_lines(rows), encoding="utf-8")

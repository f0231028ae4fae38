import pytest

from lorakit.analysis import write_report
from lorakit.runfolder import is_complete, read_rows
from support import TOY_ON_JOBS
from support.commands import run_arguments

ENVIRONMENT = '''
import moods

class Desk:
    def reset(self, mood, **_):
        self.mood, self.calls = mood, 0

    def multiply(self, a: int, b: int) -> str:
        """Multiplies.

        Args:
            a: One number.
            b: Another.
        """
        self.calls += 1
        return getattr(moods, self.mood)(a * b)

    def get_reward(self):
        return self.calls / 8
'''
MOODS = """
import time
fine = str
def tool_error(product): return product / 0
def tool_timeout(product): time.sleep(3600)
def context(product): return str(product) * 100
"""
TROUBLES = ("tool_error", "tool_timeout", "context")


@pytest.mark.slow
def test_an_environment_whose_tool_fails_in_every_way_trains_on_jobs_and_goes_on(hub, lorasync, tmp_path):
    (tmp_path / "desk.py").write_text(ENVIRONMENT)
    (tmp_path / "moods.py").write_text(MOODS)
    rows = [f"What is {321 + n}*654?,{(321 + n) * 654},{mood}\n" for n, mood in enumerate(["fine", *TROUBLES])]
    (tmp_path / "set.csv").write_text("prompt,answer,mood\n" + "".join(rows))
    settings = {"model": "toy-tools", "dataset": "set.csv", "eval_dataset": "set.csv", "environment": "desk.py:Desk"}
    settings |= {"tool_timeout_s": 0.5, "keep_rollouts": "all", "lookahead": 2, "eval_samples": 8}
    for steps in (4, 8):
        launch = lorasync(*run_arguments("run", TOY_ON_JOBS, steps=steps, **settings), "--yes")
        assert launch.finish() == 0 and not hub.running(), launch.output

    out = tmp_path / "run"
    metrics, rollouts = read_rows(out / "metrics.jsonl"), read_rows(out / "rollouts.jsonl")
    assert "Resuming from checkpoint-4" in launch.output and [row["step"] for row in metrics] == list(range(1, 9))
    assert is_complete(out / "final-adapter") and "step 8 of 8" in (out / "final-adapter/README.md").read_text()
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == [0, 4, 8]
    for recorded in (rollouts, read_rows(out / "eval_rollouts.jsonl")):
        assert {row["finish_reason"] for row in recorded} >= {"stop", *TROUBLES}
    for trouble in TROUBLES:
        assert sum(row.get(f"rollout/ended_by_{trouble}_total", 0) for row in metrics) > 0
    assert all(row["reward"] == row["rewards"]["BoxedReward"] + row["rewards"]["Desk"] for row in rollouts)
    assert {row["rewards"]["Desk"] for row in rollouts if row["finish_reason"] in TROUBLES} <= {0, 1 / 8}
    assert "a tool call failed" in write_report(out).text

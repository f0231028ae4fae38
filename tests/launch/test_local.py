import json
import os
from statistics import mean

import pandas as pd
import pytest

from lorakit.analysis import write_report
from lorakit.launch import load_recipe, replicas
from lorakit.launch.prepare import prepare
from lorakit.launch.services import TOKEN_ENV
from lorakit.local import toy
from lorakit.runfolder import is_complete, read_rows
from lorakit.task.data import load_problems
from lorakit.task.evaluate import load_policy, pass_rates
from lorakit.task.reward import is_correct
from lorasync.cli import main
from support.commands import Command, run_arguments

pytestmark = pytest.mark.slow

AS_ON_MACOS = """
import multiprocessing.queues, os
def qsize(self):
    raise NotImplementedError
multiprocessing.queues.Queue.qsize = qsize
open(os.path.join(os.path.dirname(__file__), f"patched-{os.getpid()}"), "w").close()
"""


def test_the_laptop_preset_learns_from_a_wheel_and_even_where_qsize_raises(tmp_path, wheel):
    out = tmp_path / "a run; with $odd characters"
    (tmp_path / "sitecustomize.py").write_text(AS_ON_MACOS)
    options = {"program": wheel.command, "env": {"PYTHONPATH": f"{tmp_path}:{wheel.site}"}, "cwd": tmp_path}
    with Command(tmp_path / "log", *run_arguments(out.name), **options) as command:
        command.wait_until(lambda: "step  1/" in command.output, every=0.5)
        # test_endings.py shows that the launcher ends these groups, so no process may lie outside them.
        groups = {service.pid for service in command.process.children()}
        assert {os.getpgid(process.pid) for process in command.descendants()} == groups
        assert (tmp_path / f"patched-{command.find('spawn_main').pid}").exists()
        token = command.find("gateway").environ()["LORASYNC_GATEWAY_TOKEN"]
        assert command.finish() == 0, command.output
    assert "Adapter-only vLLM sync enabled" in command.output
    assert is_complete(out / "final-adapter")
    assert str(wheel.site) in (out / "final-adapter/adapter_config.json").read_text()  # the wheel's own toy model

    rows, events = read_rows(out / "metrics.jsonl"), read_rows(out / "sync.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert mean(row["reward"] for row in rows[-6:]) - mean(row["reward"] for row in rows[:6]) >= 0.3
    assert rows[0]["kl"] < 1e-6  # trainer and replicas agree, although the trainer packs its rows
    assert sum(event["event"] == "published" for event in events) >= 10
    assert not [event for event in events if event["event"] in ("barred", "warning", "failed")]
    assert {row["replica"] for row in read_rows(out / "routing.jsonl")} == {0, 1}
    assert json.loads((out / "run.json").read_text())["versions"]["trl"] == "1.14.2"
    assert not [file for file in out.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]

    for row in rows:  # the replicas' parts add up to TRL's whole
        tokens = [row.get(f"tokens/replica_{n}", 0) for n in (0, 1)]
        assert sum(tokens) == row["batch/trained_tokens_per_step"]
        kl = sum(count * row.get(f"kl/replica_{n}", 0) for n, count in enumerate(tokens)) / sum(tokens)
        assert kl == pytest.approx(row["kl"], rel=0.25, abs=1e-6)  # TRL's is a mean of the micro-batches' means
    groups = pd.DataFrame(read_rows(out / "rollouts.jsonl")).groupby(["step", "group"])
    assert list(groups.size()) == [8] * 2 * 60 and (groups.prompt.nunique() == 1).all()
    for (step, _), group in groups:
        assert list(group.reward) == [
            float(is_correct(*pair)) for pair in zip(group.completion, group.answer, strict=True)
        ]
        assert list(group.advantage > 0) == list(group.reward > group.reward.mean())
        assert group.version.between((step - 1) // 4 - 4, (step - 1) // 4 + 1).all() and set(group.replica) <= {0, 1}

    report = write_report(out).text
    assert "Policy mismatch: no" in report and "Bottleneck: unknown" not in report

    problems = load_problems(toy.HELD_OUT)
    before, after = (mean(pass_rates(*load_policy(toy.MODEL, a), problems)) for a in (None, out / "final-adapter"))
    assert after > before + 0.2


OWN_TASK = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
dataset = "set.jsonl"
system_prompt = 'Put the result in \\boxed{}.'
reward = ["boxed", "style.py:short"]
reward_weights = [1, 0.01]
steps = 2
replicas = 1
max_tokens = 8
group_size = 4
micro_batch = 4
accumulation = 1
in_flight = 4
lookahead = 1

[trl]
warmup_steps = 3
"""


def test_a_hub_model_trains_on_published_formats_from_one_file_and_then_goes_on(tmp_path, capsys):
    gsm8k = [{"question": f"What is {n} times {n}?", "answer": f"<<{n}*{n}={n * n}>>\n#### {n * n}"} for n in range(4)]
    sanity = [
        {"problem": f"What is {n} times {n}?" + " Think." * 400 * (n == 5), "answer": n * n} for n in range(4, 11)
    ]
    (tmp_path / "set.jsonl").write_text("".join(json.dumps(row) + "\n" for row in gsm8k + sanity))
    (tmp_path / "style.py").write_text("def short(completions, **_): return [-len(str(c)) for c in completions]")
    (tmp_path / "task.toml").write_text(OWN_TASK)
    out = tmp_path / "run"
    with replicas(load_recipe(tmp_path / "task.toml"), tmp_path) as own:  # both attempts use it
        served = {"replica_urls": own.gateways[0], "replica_token_env": TOKEN_ENV}
        for steps in ({}, {"steps": 4}):
            assert main(run_arguments(str(out), str(tmp_path / "task.toml"), **served, **steps)) == 0
    assert "Resuming from checkpoint-2" in capsys.readouterr().out
    assert json.loads((out / "run.json").read_text())["problems"].items() >= {"kept": 10, "too_long": 1}.items()
    problems, rows = read_rows(out / "problems.jsonl"), read_rows(out / "metrics.jsonl")
    assert sorted(int(problem["answer"]) for problem in problems) == [n * n for n in range(11) if n != 5]
    assert {problem["prompt"][0]["content"] for problem in problems} == {"Put the result in \\boxed{}."}
    assert [row["kl"] < 1e-6 for row in rows[:2]] == [True, True]
    assert [row["learning_rate"] * 3 / 1e-3 for row in rows] == pytest.approx([0, 1, 2, 3])
    for row in rows:
        assert row["reward"] == pytest.approx(row["rewards/boxed"] + 0.01 * row["rewards/short"])
    card = (out / "final-adapter/README.md").read_text()
    assert 'base_model: "HuggingFaceTB/SmolLM2-135M-Instruct"' in card and "after step 4 of 4" in card
    revision = json.loads((out / "run.json").read_text())["model_revision"]
    assert len(revision) == 40 and f'revision="{revision}"' in card


def test_the_whole_sanity_set_passes_the_check_for_a_hub_model(tmp_path, sanity_file):
    recipe = load_recipe(model="HuggingFaceTB/SmolLM2-135M-Instruct", dataset=sanity_file)
    counts = prepare(recipe, tmp_path / "run").about["problems"]
    assert counts["too_long"] > 0 and sum(counts.values()) == 1460

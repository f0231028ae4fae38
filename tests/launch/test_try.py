"""`lorasync try`, on the toys."""

import re
import shutil

import pytest

from lorakit.launch import load_recipe, try_recipe
from lorasync.cli import main
from support import ROOT

STORED = ROOT / "tests/stored/format-1-whole"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def output(*arguments, code=0):
        assert main(["try", *map(str, arguments)]) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return output


def test_it_shows_replies_and_figures_and_makes_no_folder(command, tmp_path):
    shown = command("laptop", "--problems", 4)
    assert "4/4  What is " in shown and "\\boxed{" in shown and "Cut off: 0%" in shown
    assert shown.endswith("Nothing here needs changing.\n") and not list(tmp_path.iterdir())


def test_it_names_a_max_tokens_that_is_too_low_first():
    figures = try_recipe(load_recipe(max_tokens=5), problems=2, say=lambda _: None)
    assert (figures["cut_off"], figures["signal"]) == (1, 0)
    assert figures["advice"][0].startswith("Raise max_tokens from 5") and "fail alike" in figures["advice"][1]


def test_it_shows_each_reward_and_names_one_that_never_varies(command, tmp_path):
    (tmp_path / "mine.py").write_text("def blind(completions, **_): return ['so' in each for each in completions]")
    shown = command("laptop", "--set", "reward=boxed,mine.py:blind", "--problems", 2)
    assert "(boxed 1.00, blind 0.00)" in shown and "blind gave every reply 0.00" in shown


def test_a_prompt_is_answered_with_the_recipes_tools_and_escapes_stay_text(command, tmp_path):
    shown = "".join(command("tools", "--prompt", "What is 461*572?", "--set", f"seed={seed}") for seed in range(6))
    calls = re.findall(r'multiply\({"a": (461), "b": (\d+)}\)\s+tool: (\d+)', shown)  # the toy may miscopy a digit
    assert calls and all(int(a) * int(b) == int(result) for a, b, result in calls)
    (tmp_path / "odd.csv").write_text("prompt,answer\nWhat is \x1b[2J1+1?,2\n")
    assert "\\x1b[2J" in command("laptop", "--set", "dataset=odd.csv")


def test_an_adapter_is_tried_from_its_folder_its_run_or_an_unfinished_run(command, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    ask = ["--prompt", "What is 478+365?"]
    replies = {command("laptop", "--adapter", run / "final-adapter", *ask), command(run, *ask)}
    shutil.rmtree(run / "final-adapter")
    replies.add(command("laptop", "--adapter", run, *ask))
    assert len(replies) == 1 and "8+5=13" in replies.pop()
    assert "held-out problems" in command("laptop", "--adapter", run, "--set", "eval_dataset=toy", "--problems", 1)
    assert "it needs rank=1" in command("laptop", "--adapter", run, "--set", "rank=2", code=2)
    assert "The adapter ./nowhere must be" in command("laptop", "--adapter", "./nowhere", code=2)
    assert "not empty" in command("laptop", "--prompt", " ", code=2)

"""Rewards, tools and environments as people write them, run by the one loop that training and evaluation share."""

import asyncio
import functools
import json
import os
import subprocess
import sys
import threading

import pytest
from trl.experimental.async_grpo.async_rollout_worker import _CHILD_ENV_TO_STRIP

from lorakit.errors import InputError, RewardError
from lorakit.launch import load_recipe
from lorakit.launch.task import load_held_out, load_task
from lorakit.task import calls
from lorakit.task.chat import Chat, Turn
from lorakit.task.replies import load_tokenizer
from lorakit.task.scores import _grade_in_time, summarise
from lorakit.task.tools import Toolbox
from lorakit.task.user_reward import reward_of
from lorakit.train import compat
from support import one_process

PROBLEM = {"prompt": [{"role": "user", "content": "What is 1+1?"}], "answer": "2"}


@pytest.fixture(scope="module")
def chat():
    return Chat(*load_tokenizer(load_recipe().model_source))


@pytest.fixture
def graded(chat, tmp_path):
    """One group in which the model always writes `reply`. `mine.py` holds the source."""

    async def one_group(source, reply="\\boxed{3}", size=2, **settings):
        file = tmp_path / "mine.py"
        if not file.exists():
            file.write_text(source)
        recipe = load_recipe(**{key: value.replace("mine.py", str(file)) for key, value in settings.items()})
        toolbox = Toolbox(recipe)

        async def generate(prompt):
            return Turn(prompt, chat.tokenizer.encode(reply + "<|im_end|>"))

        talks = await asyncio.gather(*(toolbox._play(chat, PROBLEM, generate) for _ in range(size)))
        return await _grade_in_time(reward_of(recipe, chat.stops), PROBLEM, talks, recipe.solved_by)

    return one_group


JUDGE = """
import asyncio
limit = asyncio.Semaphore(1)

async def ask():
    async with limit:
        await asyncio.sleep(0)
        return 1

async def judge(completions, **_):
    return await asyncio.gather(*(ask() for _ in completions))
"""


def test_an_async_judge_keeps_its_semaphore_from_group_to_group(graded):
    for _ in range(3):
        assert [one.reward for one in asyncio.run(graded(JUDGE, reward="mine.py:judge"))] == [1, 1]


@pytest.mark.parametrize(("solved_by", "solved"), [("", 0), ("boxed", 0), ("tidy", 1), ("total", 1)])
async def test_solved_means_right_unless_the_recipe_says_otherwise(graded, solved_by, solved):
    settings = {"reward": "boxed,mine.py:tidy", "reward_weights": "1,0.5", "solved_by": solved_by}
    row = summarise([await graded("def tidy(completions, **_): return [1, 1]", **settings)])
    assert (row["reward"], row["pass@1"]) == (0.5, solved)


def test_solved_by_must_name_a_reward():
    with pytest.raises(InputError, match="solved_by must be total, or name one of boxed"):
        load_recipe(solved_by="tidy")


async def test_a_reward_gets_what_it_names_and_is_told_what_there_is(graded):
    source = "def lean(completion_texts, answer): return [len(t + a) for t, a in zip(completion_texts, answer)]\n"
    source += "def greedy(completions, trainer_state, **_): ..."
    assert [one.reward for one in await graded(source, "abc", reward="mine.py:lean")] == [4, 4]
    with pytest.raises(RewardError, match=r"it wants trainer_state, and a reward here is given .*answer.*Rename or"):
        await graded(source, reward="mine.py:greedy")


@pytest.mark.parametrize("name", ["total_score", "max_length", "min_words"])
def test_a_rewards_curve_is_its_mean_whatever_its_name(name):
    assert compat._reduce_metric(f"rewards/{name}", [0.0, 1.0, 0.5]) == 0.5
    assert compat._reduce_metric("sample/dropped_stale_total", [1.0, 1.0]) == 2


WORLD = """
import threading, time
together = threading.Barrier(4, timeout=20)

def hangs(**_):
    while True:
        time.sleep(0.01)

class Slow:
    def reset(self, **_): pass
    def get_reward(self):
        together.wait()  # passes only if all four run at once
        return 1

class Hung(Slow):
    get_reward = staticmethod(hangs)

class NeverReady(Slow):
    reset = staticmethod(hangs)
"""


async def test_slow_environments_are_asked_side_by_side(graded):
    assert [one.rewards["Slow"] for one in await graded(WORLD, size=4, environment="mine.py:Slow")] == [1] * 4


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"reward": "mine.py:hangs"}, "reward=.*mine.py:hangs"),
        ({"environment": "mine.py:Hung"}, "get_reward of .*mine.py:Hung"),
        ({"environment": "mine.py:NeverReady"}, "reset of .*mine.py:NeverReady"),
    ],
)
async def test_code_that_hangs_is_warned_of_and_then_named(graded, settings, subject, monkeypatch, caplog):
    monkeypatch.setattr(calls, "SLOW_S", 0.01)
    monkeypatch.setattr(calls, "HUNG_S", 0.3)
    with pytest.raises(RewardError, match=f"^{subject} has not returned"):
        await graded(WORLD, size=1, **settings)
    assert "mine.py" in caplog.text and "has taken over" in caplog.text


def plainly_decorated(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


async def six():
    return 6


async def cancels():
    raise asyncio.CancelledError


async def exits():
    raise SystemExit(3)


@pytest.mark.parametrize(
    ("tool", "answer", "ending"),
    [
        (plainly_decorated(six), "6", ""),
        (cancels, "RuntimeError: it raised CancelledError", "tool_error"),
        (exits, "SystemExit: 3", "tool_error"),
        (lambda: "half \ud83d", "half ?", ""),
    ],
)
async def test_whatever_a_tool_does_ends_at_most_its_rollout(tool, answer, ending):
    assert await calls.call_tool(tool, {}, 30) == (answer, ending)
    assert await calls.call_tool(six, {}, 30) == ("6", "")


async def test_an_async_tool_that_blocks_holds_up_neither_the_worker_nor_later_calls():
    released = threading.Event()

    async def blocks():
        released.wait()

    assert (await calls.call_tool(blocks, {}, 0.2))[1] == "tool_timeout"
    assert await calls.call_tool(six, {}, 30) == ("6", "")
    released.set()


def test_a_process_for_users_code_has_no_gpu_or_rank_and_ends_if_it_freezes():
    code = "import os, re; from lorakit.task import calls; calls.HUNG_S, calls.SLOW_S = 1.5, 0;"
    code += (
        "calls._give_process_to_users_code(); print(*os.environ, repr(os.environ['CUDA_VISIBLE_DEVICES']), flush=True);"
    )
    code += "import time; time.sleep(0.1); re.match('(a*)*b', 'a' * 60)"
    of_a_rank = {*_CHILD_ENV_TO_STRIP[:6], "TORCHELASTIC_RUN_ID"}
    env = os.environ | dict.fromkeys([*of_a_rank, "CUDA_VISIBLE_DEVICES"], "1")
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
    assert not of_a_rank & set(done.stdout.split()) and done.stdout.endswith("''\n")
    assert done.returncode == 1 and "in match" in done.stderr


def test_only_the_boxed_reward_asks_for_a_box(tmp_path):
    (tmp_path / "set.csv").write_text("question,answer\nWhere?,Oslo\n")
    (problem,) = load_task(load_recipe(dataset=tmp_path / "set.csv", reward="brief")).problems
    assert problem["prompt"] == [{"role": "user", "content": "Where?"}]


OBJECTS = [{"numbers": [1, 2], "target": 3}, {"z": 1.5, "a": {"b": None}}, {"numbers": ["x"]}]


def test_objects_reach_the_reward_in_training_whole_and_a_constant_reward_is_named(tmp_path):
    rows = [json.dumps({"prompt": f"What is {number}?", "answer": answer}) for number, answer in enumerate(OBJECTS)]
    (tmp_path / "set.jsonl").write_text("\n".join(rows))
    source = "seen = []\ndef keeps(answer, **_):\n    seen.append(repr(answer[0])); answer[0].clear()\n"
    source += "    return list(range(len(answer)))\ndef blind(completions, **_): return ['1' in c for c in completions]"
    (tmp_path / "mine.py").write_text(source)
    rewards = [f"{tmp_path}/mine.py:{name}" for name in ("keeps", "blind")]
    recipe, said = load_recipe(dataset=tmp_path / "set.jsonl", reward=rewards, group_size=2), []
    _, loop = one_process.build(recipe, tmp_path / "run", said.append)
    assert [line for line in said if "to every made-up reply" in line and "blind" in line]
    for group in range(6):
        one_process.samples_of_a_group(loop, lambda prompt: Turn(prompt, [5], [-1.0]), group)
    seen = loop._reward._rewards["keeps"].reward._function.__globals__["seen"]
    assert sorted(seen) == sorted(map(repr, OBJECTS * 2))


def test_problems_that_an_environment_tells_apart_are_not_taken_for_the_same(tmp_path, monkeypatch):
    for name, levels in {"train": [1, 2], "held": [2, 3, 4]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"prompt": "Play.", "level": n}) for n in levels))
    (tmp_path / "mine.py").write_text(WORLD)
    monkeypatch.setattr(
        "lorakit.launch.task.RewardTrial.of_own_files", lambda _: {"tools": [], "prompts": [PROBLEM["prompt"]]}
    )
    files = {"dataset": tmp_path / "train.jsonl", "eval_dataset": tmp_path / "held.jsonl"}
    recipe = load_recipe("tools", reward=[], tools=[], environment=f"{tmp_path}/mine.py:Slow", **files)
    assert load_held_out(recipe, load_task(recipe).problems)[1] == 1


def test_truncated_sampling_is_warned_of():
    said = []
    load_task(load_recipe(trl={"top_p": 0.9}), said.append)
    assert [line for line in said if line.startswith("Warning: with trl.top_p")]

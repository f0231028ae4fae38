"""Rewards, tools and environments as people write them, run by the one `Task` that every command uses."""

import asyncio
import contextlib
import functools
import json
import os
import subprocess
import sys
import threading

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakit.errors import InputError, RewardError
from lorakit.launch import load_recipe
from lorakit.launch.services import TOKEN_ENV
from lorakit.task import calls
from lorakit.task.chat import Chat, Turn
from lorakit.task.replies import load_tokenizer
from lorakit.task.rewards import weighted_sum
from lorakit.task.scores import summarise
from lorakit.task.task import Task
from lorasync.sync.receiver import SECRET_ENV
from support.commands import wait_for

PROBLEM = {"prompt": [{"role": "user", "content": "What is 1+1?"}], "answer": "2"}


@pytest.fixture(scope="module")
def chat():
    return Chat(*load_tokenizer(load_recipe().model_source))


@pytest.fixture
def task_of(chat, tmp_path, monkeypatch):
    """A task whose `mine.py` holds the source."""
    monkeypatch.chdir(tmp_path)

    def make(source="", **settings):
        (tmp_path / "mine.py").write_text(source)
        return tasks.enter_context(Task(load_recipe(**{"reward": "mine.py:score"} | settings), chat))

    with contextlib.ExitStack() as tasks:
        yield make


def graded(task, replies=("\\boxed{3}",) * 2, problem=PROBLEM):
    """One group, in which the model writes these replies."""

    async def write(reply, prompt):
        return Turn(prompt, task.chat.tokenizer.encode(reply + "<|im_end|>"))

    async def one_group():
        talks = await asyncio.gather(*(task.play(problem, functools.partial(write, reply)) for reply in replies))
        return await task.grade(problem, talks)

    return asyncio.run(one_group())


def rewards(*arguments, **options):
    return [one.reward for one in graded(*arguments, **options)]


RUNS_THE_CODE = """
import multiprocessing, signal, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

def passes(body):
    names = {}
    exec("def add(a, b):\\n" + body, names)
    assert names["add"](1, 1) == 2

def in_a_process(method, body):
    child = multiprocessing.get_context(method).Process(target=passes, args=(body,))
    child.start()
    child.join()
    return child.exitcode == 0

def forked(completion_texts): return [in_a_process("fork", body) for body in completion_texts]
def spawned(completion_texts): return [in_a_process("spawn", body) for body in completion_texts]

def pooled(completion_texts):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return [pool.submit(passes, body).exception() is None for body in completion_texts]

def with_an_alarm(completion_texts):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    programs = [f"def add(a, b):\\n{body}assert add(1, 1) == 2" for body in completion_texts]
    return [subprocess.run([sys.executable, "-c", each]).returncode == 0 for each in programs]
"""


@pytest.mark.parametrize("file", ["code.py", "pack/checks.py"])
def test_a_reward_may_run_the_models_code_in_a_process_of_any_kind(task_of, tmp_path, file):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/__init__.py").touch()
    (tmp_path / file).write_text(RUNS_THE_CODE)
    names = ["forked", "spawned", "pooled", "with_an_alarm"]
    task = task_of(reward=[f"{file}:{name}" for name in names])
    right, wrong = graded(task, ["    return a + b\n", "    return a - b\n"])
    assert (right.rewards, wrong.rewards) == (dict.fromkeys(names, 1), dict.fromkeys(names, 0))


def test_a_file_inside_a_package_may_import_its_neighbours(task_of, tmp_path):
    files = {"pack/__init__.py": "", "pack/worth.py": "WORTH = 3", "pack/inner/__init__.py": ""}
    files["pack/inner/score.py"] = "from ..worth import WORTH\ndef score(answer): return [WORTH for _ in answer]"
    (tmp_path / "pack/inner").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert rewards(task_of(reward="pack/inner/score.py:score")) == [3, 3]


def test_a_reward_from_an_installed_package_loads(task_of):
    from trl.rewards import accuracy_reward

    problem = PROBLEM | {"solution": "$\\frac{1}{2}$"}
    assert rewards(task_of(reward=accuracy_reward), ["\\boxed{0.5}", "\\boxed{3}"], problem) == [1, 0]


def test_an_edited_helper_is_read_again(task_of, tmp_path):
    for worth in (1, 2):
        (tmp_path / "helpers.py").write_text(f"WORTH = {worth}")
        assert rewards(task_of("import helpers\ndef score(**_): return [helpers.WORTH]"), ["a"]) == [worth]


def test_two_folders_may_each_have_a_file_and_a_helper_of_one_name(task_of, tmp_path):
    for number, folder in enumerate([tmp_path / "a", tmp_path / "b"], 1):
        folder.mkdir()
        (folder / "helpers.py").write_text(f"WORTH = {number}")
        (folder / "mine.py").write_text("import helpers\ndef score(answer): return [helpers.WORTH for _ in answer]")
    (one, _) = graded(task_of(reward="a/mine.py:score,b/mine.py:score", reward_weights="2,-0.5"))
    assert (one.rewards, one.reward) == ({"score_1": 1, "score_2": 2}, 1)


JUDGE = """
from __future__ import annotations
import asyncio, dataclasses
limit = asyncio.Semaphore(1)

@dataclasses.dataclass
class Verdict:
    worth: int

async def ask():
    async with limit:
        await asyncio.sleep(0)
        return Verdict(1).worth

async def score(completions, **_):
    return await asyncio.gather(*(ask() for _ in completions))
"""


def test_an_async_judge_keeps_its_semaphore_from_group_to_group(task_of):
    task = task_of(JUDGE)
    assert [rewards(task) for _ in range(3)] == [[1, 1]] * 3


@pytest.mark.parametrize(("solved_by", "solved"), [("", 0), ("boxed", 0), ("score", 1), ("total", 1)])
def test_solved_means_right_unless_the_recipe_says_otherwise(task_of, solved_by, solved):
    settings = {"reward": "boxed,mine.py:score", "reward_weights": "1,0.5", "solved_by": solved_by}
    row = summarise([graded(task_of("def score(**_): return [1, 1]", **settings))])
    assert (row["reward"], row["pass@1"]) == (0.5, solved)


def test_solved_by_must_name_a_reward():
    with pytest.raises(InputError, match="solved_by must be total, or name one of boxed"):
        load_recipe(solved_by="tidy")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"reward": ["boxed", "a.py:b"], "reward_weights": [1]}, "needs 2 numbers"),
        ({"reward_weights": [0]}, "nothing would be learned"),
        ({"reward": []}, "get_reward"),
        ({"tools": "calculator"}, "FILE.py:NAME"),
    ],
)
def test_rewards_and_tools_that_make_no_sense_are_refused(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        load_recipe(**settings)


def test_none_leaves_out_its_reply_unless_the_whole_group_has_it(task_of):
    source = "def score(**_): return [1, None, float('nan')]\ndef absent(**_): return [None] * 3"
    task = task_of(source, reward="boxed,mine.py:score,mine.py:absent")
    assert rewards(task, ["\\boxed{2}"] * 3) == [2, None, None]


@given(st.lists(st.tuples(*[st.sampled_from([None, 0.0, 1.0])] * 3), min_size=1, max_size=4))
def test_the_sums_of_a_group_all_have_the_same_terms(group):
    values = {name: [reply[place] for reply in group] for place, name in enumerate("abc")}
    totals = weighted_sum(values, {"a": 1, "b": 10, "c": 0}, len(group))
    scored = [reply for reply, total in zip(group, totals, strict=True) if total is not None]
    assert len({(a is None, b is None) for a, b, _ in scored}) <= 1
    for (a, b, _), total in zip(group, totals, strict=True):
        assert None in (a, b) or total == a + 10 * b  # a term with no weight leaves nothing out


def test_a_reward_gets_what_it_names_and_is_told_what_there_is(task_of):
    source = "def score(completion_texts, order_id): return [len(t) + n for t, n in zip(completion_texts, order_id)]\n"
    source += "def greedy(completions, trainer_state, **_): ..."
    assert rewards(task_of(source), [" abc\n"], PROBLEM | {"order id": 10}) == [15]
    with pytest.raises(RewardError, match=r"it wants trainer_state, and a reward here is given .*answer.*Rename or"):
        graded(task_of(source, reward="mine.py:greedy"))


def test_objects_reach_a_reward_whole_whatever_another_did_to_them(task_of):
    answer = {"numbers": [1, 2], "a": {"b": None}, "z": 1.5}
    source = f"def score(answer):\n    same = [each == {answer} for each in answer]; answer[0].clear(); return same"
    task = task_of(source, reward="mine.py:score,mine.py:score")
    assert rewards(task, problem=PROBLEM | {"answer": answer}) == [2, 2]


@pytest.mark.parametrize("value", ["float('inf')", "'1'", "[1]"])
def test_a_reward_that_cannot_be_trained_on_names_itself_and_the_problem(task_of, value):
    with pytest.raises(RewardError, match=r"mine\.py:score failed on the problem 'What is 1\+1\?'"):
        graded(task_of(f"def score(**_): return [0, {value}]"))


def test_a_failure_of_math_verify_under_a_reward_is_counted_and_told(task_of, caplog):
    source = "from lorakit.task import algebra, reward\nalgebra.CPU_LIMIT_S = 0.1\n"
    source += "def score(completion_texts): return [reward.is_correct(text, '8') for text in completion_texts]"
    task = task_of(source)
    before = task.grader_failures
    assert rewards(task, ["\\boxed{9^{9^{9^9}}}"]) == [0]
    assert task.grader_failures == before + 1 and "ran past 0.1 s" in caplog.text


WORLD = """
import re, threading, time
together = threading.Barrier(4, timeout=20)

def score(**_):
    while True:
        time.sleep(0.01)

def freezes(**_):
    re.match("(a*)*b", "a" * 60)

class Slow:
    def reset(self, **_): pass
    def get_reward(self):
        together.wait()  # passes only if all four run at once
        return 1

class Hung(Slow):
    get_reward = staticmethod(score)

class NeverReady(Slow):
    reset = staticmethod(score)
"""


def test_slow_environments_are_asked_side_by_side(task_of):
    task = task_of(WORLD, reward=[], environment="mine.py:Slow")
    assert [one.rewards for one in graded(task, ["a"] * 4)] == [{"Slow": 1}] * 4


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({}, "reward=.*mine.py:score"),
        ({"environment": "mine.py:Hung"}, "get_reward of .*mine.py:Hung"),
        ({"environment": "mine.py:NeverReady"}, "reset of .*mine.py:NeverReady"),
    ],
)
def test_code_that_hangs_is_warned_of_and_then_named(task_of, settings, subject, monkeypatch, caplog):
    task = task_of(WORLD, **settings)
    asyncio.run(task._process.ready())
    monkeypatch.setattr(calls, "SLOW_S", 0.01)
    monkeypatch.setattr(calls, "HUNG_S", 1)
    with pytest.raises(RewardError, match=f"^{subject} has not returned"):
        graded(task, ["a"])
    assert "mine.py" in caplog.text and "has taken over" in caplog.text


def test_code_that_keeps_the_interpreters_lock_ends_its_process_with_a_stack(task_of, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr(calls, "HUNG_S", 2)
        patch.setattr(calls, "SLOW_S", 0)
        task = task_of(WORLD, reward="mine.py:freezes")
    with pytest.raises(RewardError, match=r"mine\.py:freezes exited with code 1"):
        graded(task)
    assert "in freezes" in capfd.readouterr().err


def test_the_users_code_sees_no_gpu_rank_or_token(task_of, tmp_path, monkeypatch):
    hidden = ["HF_TOKEN", TOKEN_ENV, SECRET_ENV, "MY_REPLICAS", "RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    for name in [*hidden, "CUDA_VISIBLE_DEVICES", "MY_JUDGE"]:
        monkeypatch.setenv(name, "7")
    source = "import json, os\nKEY = os.environ['HF_TOKEN']\nclass World:\n  def get_reward(self): return int(KEY)\n"
    source += "  def reset(self, **_): json.dump(dict(os.environ), open('seen.json', 'w'))"
    task = task_of(source, reward=[], environment="mine.py:World", replica_token_env="MY_REPLICAS")
    assert rewards(task, ["a"]) == [7]  # a judge can still make its client at the top of its file
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert not seen.keys() & set(hidden) and (seen["CUDA_VISIBLE_DEVICES"], seen["MY_JUDGE"]) == ("", "7")


LEAVES_A_CHILD = """
import multiprocessing, time
def score(**_):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    return [child.pid]
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_what_a_reward_has_started_ends_with_its_task(task_of):
    task = task_of(LEAVES_A_CHILD)
    (pid,) = rewards(task, ["a"])
    assert not has_ended(int(pid))
    task.close()
    wait_for(lambda: has_ended(int(pid)), timeout=10)


def test_it_also_ends_with_a_process_that_was_killed(tmp_path):
    (tmp_path / "mine.py").write_text(LEAVES_A_CHILD)
    program = f"""
import asyncio, os
from lorakit.task.user_process import Source, UserProcess
source = Source("mine.py:score", "{tmp_path}/mine.py")
columns = {{"prompts": [[{{"content": ""}}]], "completions": [""]}}
print(*asyncio.run(UserProcess([source], [], None, quiet=True).ask("reward", source, columns, False)), flush=True)
os.kill(os.getpid(), 9)
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    pid = float(subprocess.run([sys.executable, "-c", program], env=env, capture_output=True).stdout)
    wait_for(lambda: has_ended(int(pid)), timeout=10)
    assert [file.name for file in tmp_path.iterdir()] == ["mine.py"]


def plainly_decorated(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


async def six():
    return 6


class Abort(BaseException):
    pass


def raising(error):
    def tool():
        raise error

    return tool


def raising_later(error):
    async def tool():
        raise error

    return tool


@pytest.mark.parametrize(
    ("tool", "answer", "ending"),
    [
        (plainly_decorated(six), "6", ""),
        (raising_later(asyncio.CancelledError), "RuntimeError: it raised CancelledError", "tool_error"),
        (raising_later(SystemExit(3)), "SystemExit: 3", "tool_error"),
        (raising_later(Abort), "RuntimeError: it raised Abort", "tool_error"),
        (raising(Abort), "RuntimeError: it raised Abort", "tool_error"),
        (raising(GeneratorExit), "RuntimeError: it raised GeneratorExit", "tool_error"),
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

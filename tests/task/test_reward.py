import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from lorakit.task import algebra
from lorakit.task.brief import brief
from lorakit.task.reward import BoxedReward, is_correct, last_boxed


@pytest.mark.parametrize(
    ("text", "boxed"),
    [
        (r"\boxed{1} or \boxed{2}", "2"),
        (r"\boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\left\{ 1 \right.}", r"\left\{ 1 \right."),
        (r"\boxed{1} and then \boxed{2", None),
        ("just 2", None),
        (r"<think>\boxed{1}</think> No idea.", None),
        (r"<think>So \boxed{1}", None),
        ("\\boxed{1}\n</think> No idea.", None),
        (r"\boxed{1}</think>\boxed{2}<think>\boxed{3}</think>", "2"),
    ],
)
def test_the_last_box_is_the_answer(text, boxed):
    assert last_boxed(text) == boxed


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        ("0.5", r"\frac{1}{2}", True),
        (r"\sqrt{8}", r"2\sqrt{2}", True),
        ("1+x", "x+1", True),
        ("007", "7", True),
        ("60", r"60^\circ", True),
        ("61", r"60^\circ", False),
        ("8", "7", False),
        ("-7", "7", False),
        ("(2,1)", "(1,2)", False),
        ("", "7", False),
        ("7\n\x00\ud800", "8", False),
    ],
)
def test_answers_are_compared_as_mathematics(answer, gold, right):
    assert is_correct(f"so \\boxed{{{answer}}}", gold) is right


def test_a_completion_cut_off_by_the_limit_earns_nothing():
    completions = [[{"role": "assistant", "content": r"\boxed{7}"}]] * 3
    score = BoxedReward(max_tokens=3, eos_token_id=0)
    assert score(completions, [[5, 0], [5, 5, 0], [5, 5, 5]], answer=["7"] * 3, prompts=None) == [1, 1, 0]


@pytest.mark.parametrize("stop_tokens", [[0, 1], (1, 0), frozenset({0, 1})])
def test_any_stop_token_ends_a_completion(stop_tokens):
    assert [BoxedReward(2, stop_tokens).finished([5, last]) for last in (0, 1, 5)] == [True, True, False]


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("Lisbon.", "lisbon", 1),
        ("They all met in New York City.", "New York", 1),
        ("They all met up in New York City.", "New York", 0.25),
        ("A lampshade", "lamp", 0),
        ("It is -3.5.", ["3.5", "5"], 0),
        ("Lima", ["Oslo", "Lima"], 1),
        ("", "+", 0),
        ("首都是北京。", "北京", 1),
        ("首都是南京。", "北京", 0),
        ("我想了很久，最后觉得这个问题的答案是北京。", "北京", 0.25),
        ("答案是51个", "51", 1),
        ("수도는 서울입니다.", "서울", 1),
        ("เมืองหลวงคือกรุงเทพ", "กรุงเทพ", 1),
        ("काम", "कौम", 0),
        ("यह काम है।", "काम", 1),
        ("Cafe\u0301", "café", 1),
        ("İZMİR", "İzmir", 1),
        ("51", "51.0", 1),
        ("It is 1,250.", "1250", 1),
        ("٥١", "51", 1),
        ("510", "51.0", 0),
        ("10-12", "12", 1),
        ("C", "C++", 0),
        ("<think>Maybe Lima or Quito or", "Lima", 0),
    ],
)
def test_brief_pays_for_the_answer_in_few_words(reply, answer, reward):
    assert brief([[{"role": "assistant", "content": reply}]], [answer]) == [reward]


def test_a_grader_that_times_out_or_dies_is_counted_and_grading_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(algebra, "CPU_LIMIT_S", 0.5)
    monkeypatch.setattr(algebra, "grader", algebra.Grader())
    with ThreadPoolExecutor(2) as threads:
        verdicts = list(threads.map(is_correct, [r"\boxed{9^{9^{9^9}}}", r"\boxed{2^3}"], ["8", "8"], timeout=120))
    assert verdicts == [False, True] and algebra.grader.failures == 1
    assert is_correct(r"\boxed{2^3}", "8")
    algebra.grader._child.kill()
    algebra.grader._child.wait()
    assert is_correct(r"\boxed{2^3}", "8") and algebra.grader.failures == 2
    algebra.grader.close()
    (warning,) = caplog.messages
    assert "ran past 0.5 s" in warning and "9^{9^{9^9}}" in warning


def test_plain_answers_need_no_math_verify():
    code = (
        "import sys; from lorakit.task import gold, reward as r; gold.check_gold_answers(['1/2']);"
        "[r.is_correct('\\\\boxed{%s}' % a, b) for a, b in [('07', '7'), ('1.5', '2'), ('cat', 'act'), ('5 m', '5')]];"
        "assert r.algebra.grader._child is None and not {'math_verify', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_works_in_a_daemon_process_like_trls_worker():
    with multiprocessing.get_context("spawn").Pool(1) as daemon:
        assert daemon.apply(is_correct, (r"\boxed{1/2}", "0.5"))


@pytest.mark.slow
def test_every_sanity_answer_is_accepted_and_wrong_ones_are_not(sanity_rows):
    answers = [row["answer"] for row in sanity_rows]
    assert len(answers) == 1460
    assert [gold for gold in answers if not is_correct(f"So \\boxed{{{gold}}}.", gold)] == []
    assert [gold for gold in answers if not algebra.grader.equivalent(gold, gold)] == []  # not by text alone
    assert [gold for gold in answers if is_correct(f"\\boxed{{{gold}}}, no: \\boxed{{987654}}", gold)] == []
    others = pairwise(answers)
    accepted = [(a, b) for a, b in others if a != b and is_correct(f"\\boxed{{{a}}}", b)]
    assert accepted == [("60", r"60^\circ")]  # a right answer: that problem asks for an angle in degrees

"""The evaluator's process dies, and the requests that it sends."""

import os
import signal

import aiohttp
import pytest
from aiohttp import web

from lorakit.errors import RunError
from lorakit.launch import load_recipe
from lorakit.task import evaluator, remote


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    """An evaluator whose process runs `work`, given as an expression."""
    monkeypatch.setattr(evaluator, "_LAST_MOMENTS_S", 0)
    made = evaluator.Evaluator(load_recipe(), tmp_path, None)
    submit = evaluator.ProcessPoolExecutor.submit

    def score(work):
        monkeypatch.setattr(evaluator.ProcessPoolExecutor, "submit", lambda pool, *_: submit(pool, eval, work))
        return made._tries(tmp_path)

    yield score
    if made._process:
        made._process.shutdown()


def test_a_process_that_was_killed_while_idle_costs_no_score(scoring):
    first = scoring("__import__('os').getpid()")
    os.kill(first, signal.SIGKILL)
    assert scoring("__import__('os').getpid()") != first


def test_one_that_dies_twice_is_reported_with_its_ending(scoring):
    with pytest.raises(RuntimeError, match="exited with code 7 at the second try"):
        scoring("__import__('os')._exit(7)")


async def test_every_setting_is_sent_and_a_refusal_is_final_and_shown():
    bodies = []

    async def refuse(request):
        bodies.append(await request.json())
        return web.json_response({"error": {"message": "maximum context length is 64"}}, status=400)

    app = web.Application()
    app.router.add_post("/v1/completions", refuse)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server, recipe = f"http://127.0.0.1:{runner.addresses[0][1]}", load_recipe(eval_dataset="toy", trl={"top_k": 5})
    async with aiohttp.ClientSession() as session:
        with pytest.raises(RunError, match="maximum context length is 64"):
            await remote._patiently(lambda prompt: remote._complete(session, server, recipe.held_out, "m", prompt), [1])
    await runner.cleanup()
    (body,) = bodies
    assert {
        "top_p": 1.0,
        "top_k": 5,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "temperature": 1.0,
    }.items() <= body.items()

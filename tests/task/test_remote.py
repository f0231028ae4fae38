"""The requests that training and evaluation send."""

import aiohttp
import pytest
from aiohttp import web

from lorakit.errors import RunError
from lorakit.launch import load_recipe
from lorakit.task import remote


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
            await remote._patiently(lambda prompt: remote.complete(session, server, recipe, "m", prompt, (2, 7)), [1])
    await runner.cleanup()
    (body,) = bodies
    assert {
        "top_p": 1.0,
        "top_k": 5,
        "stop_token_ids": [2, 7],
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "temperature": 1.0,
    }.items() <= body.items()

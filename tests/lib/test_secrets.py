"""A token or a secret of any length works, and is not shown when a gateway's page quotes it."""

import pytest
from aiohttp import web

from harness import rig as settings
from lorasync.sync.receiver import SECRET_HEADER

SECRETS = ["e", "data", "error", "message", "hf_" + "x" * 34]


@pytest.fixture(params=SECRETS)
def secret(request, monkeypatch):
    monkeypatch.setattr(settings, "TOKEN", request.param)
    monkeypatch.setattr(settings, "SECRET", request.param)
    return request.param


async def test_it_does_not_change_what_is_parsed(rig, secret):
    await rig.start(1, transport="direct")
    assert (await rig.load("v1")).status == (await rig.rollout("v1")).status == 200
    refused, too_long = await rig.load("v2", rank=8), await rig.rollout("v1", max_tokens=5000)
    assert refused.status == 400 and "greater than max_lora_rank" in refused.json["error"]["message"]
    assert too_long.status == 400 and "maximum context length" in too_long.json["error"]["message"]
    assert (await rig.call("GET", "/v1/models")).json["data"][0]["id"] == "base"


@pytest.mark.parametrize("header", ["Authorization", SECRET_HEADER])
async def test_it_is_masked_in_what_is_shown(rig, secret, header, caplog):
    await rig.start(1, transport="direct", load_timeout_s=0.1)
    (gateway,) = rig.gateways
    forward = gateway.forward

    async def quoting(request, body):
        if request.method == "GET" or header not in request.headers:
            return await forward(request, body)
        return web.Response(status=413, text=f"You sent <{request.headers[header].split()[-1]}>")

    gateway.forward = quoting
    shown = [(await rig.load("v1")).text, (await rig.call("GET", "/stats")).text, caplog.text]
    if header == "Authorization":
        shown.append((await rig.rollout("base")).text)
    assert all("<[token]>" in text and f"<{secret}>" not in text for text in shown)

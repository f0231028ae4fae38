import pytest

from lorasync.proxy import Proxy, ProxyConfig
from lorasync.sync import Expected, Sync


@pytest.fixture(autouse=True)
def hub_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hub-secret")


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("https://abc--8000.hf.jobs", "hub-secret"),
        ("https://ABC--8000.HF.JOBS/", "hub-secret"),
        ("http://abc--8000.hf.jobs", None),
        ("https://abc.hf.jobs.example", None),
        ("https://nothf.jobs", None),
        ("https://a.example/abc.hf.jobs", None),
        ("http://127.0.0.1:8000", None),
    ],
)
def test_the_hub_token_is_for_jobs_alone(url, token):
    assert ProxyConfig([url]).token_for(url) == token  # builds no connection


def test_a_named_variable_goes_to_every_replica(monkeypatch):
    monkeypatch.setenv("MINE", "own-secret\n")
    assert ProxyConfig(["http://127.0.0.1:1"], token_env="MINE").token_for("http://127.0.0.1:1") == "own-secret"


@pytest.mark.parametrize("token", ["hub-secret", "hf_another_secret"])
def test_a_hub_token_never_leaves_this_machine_in_the_clear(monkeypatch, token):
    """None of these builds a connection."""
    monkeypatch.setenv("MINE", token)
    for url in ("http://localhost:1", "http://[::1]:1", "https://node.example"):
        assert ProxyConfig([url], "MINE").token_for(url) == token
    for refused in (lambda url: ProxyConfig([url], "MINE"), lambda url: Sync([url], token)):
        with pytest.raises(ValueError, match="Hub token in the clear") as error:
            refused("http://node.example:8000")
        assert "secret" not in str(error.value)
    monkeypatch.setenv("MINE", "own")
    assert ProxyConfig(["http://node.example"], "MINE").token_for("http://node.example") == "own"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"replicas": []}, "At least one"),
        ({"replicas": ["127.0.0.1:8000"]}, "a URL such as"),
        ({"replicas": ["http://me:secret@127.0.0.1"]}, "no credentials"),
        ({"replicas": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "twice"),
        ({"token_env": "a-secret-typed-here"}, "not set"),
        ({"transport": "post"}, "bucket or direct"),
        ({"poll_s": 0}, "poll_s"),
        ({"replicas": ["http://127.0.0.1:1,http://127.0.0.1:2"]}, "Repeat --replica"),
        ({"replicas": ["http://127.0.0.1:1/v1/"]}, "without /v1"),
        ({"expected": Expected(rank=0)}, "rank must be 1"),
        ({"expected": Expected(context=0)}, "context must be 1"),
        ({"expected": Expected(max_staleness=-3)}, "max_staleness must be 0"),
    ],
)
def test_bad_settings_are_named_without_their_secrets(settings, complaint):
    with pytest.raises(ValueError, match=complaint) as error:
        ProxyConfig(**{"replicas": ["http://127.0.0.1:1"]} | settings)
    assert "secret" not in str(error.value)


def test_a_port_out_of_range_is_refused():
    with pytest.raises(ValueError, match="65535"):
        Proxy(ProxyConfig(["http://127.0.0.1:1"]), 99_999)

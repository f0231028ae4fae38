import pytest

from lorakit.launch import load_recipe, replicas

# With these, vLLM's CPU build runs its model in the engine's process, as it does on one GPU, and compiles no sampler.
LEAN = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture
def lean_vllm(monkeypatch):
    for name, value in LEAN.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def vllm_bucket(tmp_path_factory):
    return tmp_path_factory.mktemp("bucket")


@pytest.fixture(scope="session")
def vllm_fleet(vllm_bucket):
    """Two real replicas for every test that the toy will do for. Through their gateways, the bucket is late."""
    recipe = load_recipe(engine="vllm", transport="direct", bucket_lag_s=0.3)
    environment = pytest.MonkeyPatch()
    for name, value in LEAN.items():
        environment.setenv(name, value)
    with replicas(recipe, vllm_bucket) as started:
        environment.undo()
        yield started

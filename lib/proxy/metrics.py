"""Replicas' Prometheus pages: the few figures that are watched, and all merged for the trainer."""

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

WATCHED = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:num_preemptions_total": "preemptions",
}


def _parse(page: str) -> list[Metric]:
    try:
        return list(text_string_to_metric_families(page))
    except ValueError:
        return []


def watched(page: str) -> dict[str, float]:
    # Parsing vLLM's whole page every second would cost more than the rollouts do.
    lines = [line for line in page.splitlines() if line.startswith(tuple(WATCHED))]
    samples = [sample for family in _parse("\n".join(lines)) for sample in family.samples]
    return {WATCHED[sample.name]: sample.value for sample in samples if sample.name in WATCHED}


def merge(pages: Mapping[int, str], counts: Mapping[tuple[str, int], int]) -> bytes:
    """Every sample under a `replica` label, so that TRL's sums and maxima describe the fleet."""
    merged: dict[str, Metric] = {}
    for replica, page in pages.items():
        for family in _parse(page):
            empty = Metric(family.name, family.documentation, family.type)
            target = merged.setdefault(family.name, empty)
            for sample in family.samples:
                target.add_sample(sample.name, sample.labels | {"replica": str(replica)}, sample.value)
    for (what, replica), count in counts.items():
        name = f"lorasync:{what}"
        target = merged.setdefault(name, Metric(name, f"The proxy's count of: {what}", "counter"))
        target.add_sample(f"{name}_total", {"replica": str(replica)}, count)
    return generate_latest(SimpleNamespace(collect=merged.values))

"""500 healthy steps on two bfloat16 replicas, with a sync after each: false_alarms.py FOLDER. Nobody may be barred.

The learning rate is low, so that the adapter passes slowly through the sizes that rounding could hide.
"""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from lorakit.launch import load_recipe, replicas, services
from lorakit.local import toy
from lorakit.runfolder import read_rows
from lorasync.proxy import Proxy, ProxyConfig
from lorasync.sync.strength import strength
from support.by_hand import FOLDER, TOY_FLAGS

STEPS = 500
SMALL_STEPS = "--gradient_accumulation_steps 2 --max_inflight_tasks 8 --queue_maxsize 8 --learning_rate 2e-4"


def in_bfloat16(*arguments, usual=services.replica_flags):
    """No recipe key gives the embedded engine this type on a CPU."""
    return [*usual(*arguments), "--dtype", "bfloat16"]


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    with (
        mock.patch.object(services, "replica_flags", in_bfloat16),
        replicas(load_recipe(), out) as fleet,
        Proxy(ProxyConfig(fleet.urls, records=out)) as proxy,
    ):
        flags = [*TOY_FLAGS, *SMALL_STEPS.split(), "--model", toy.MODEL, "--max_steps", STEPS, "--save_steps", STEPS]
        flags += ["--output_dir", out, "--vllm_server_base_url", proxy.url]
        subprocess.run([sys.executable, FOLDER / "train.py", *map(str, flags)], check=True)
    events = read_rows(out / "sync.jsonl")
    gaps = [event["gap"] for event in events if event["event"] == "serving"]
    print("strength at the end:", strength(out / f"checkpoint-{STEPS}"))
    print(Counter(event["event"] for event in events), f"{gaps.count(0)} gaps of 0, {gaps.count(None)} unchecked")
    alarms = [event["message"] for event in events if "message" in event]
    print(len(alarms), "warnings", *alarms, sep="\n")

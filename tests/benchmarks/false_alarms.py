"""500 healthy steps on bfloat16 replicas, with a sync after each. The policy check must bar nobody.

The learning rate is low, so that the adapter passes slowly through the sizes that rounding could hide.
"""

import sys
import tempfile
from collections import Counter

from lorakit.launch import load_recipe, run
from lorakit.runfolder import read_rows
from lorasync.sync.strength import strength

SMALL_STEPS = {"accumulation": 2, "in_flight": 16, "queue_size": 16, "sync_every": 1, "sync": "overlap"}

if __name__ == "__main__":
    settings = SMALL_STEPS | {"steps": 500, "learning_rate": 2e-4, "bucket_lag_s": 0}
    settings |= dict(word.split("=") for word in sys.argv[1:])  # such as engine=vllm
    with tempfile.TemporaryDirectory() as folder:
        out = run(load_recipe(vllm_args=["--dtype", "bfloat16"], **settings), folder)
        events = read_rows(out / "sync.jsonl")
        print("strength at the end:", strength(out / "final-adapter"))
    gaps = [event["gap"] for event in events if event["event"] == "serving"]
    print(Counter(event["event"] for event in events), f"{gaps.count(0)} gaps of 0, {gaps.count(None)} unchecked")
    alarms = [event["message"] for event in events if "message" in event and not event.get("starting")]
    print(len(alarms), "warnings", *alarms, sep="\n")

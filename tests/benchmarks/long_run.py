"""A 500-step run with nothing wrong, to count the policy check's false alarms."""

import tempfile
from collections import Counter

from lorasync.launch import load_recipe, run
from lorasync.runfolder import read_rows
from support.results import save

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        out = run(load_recipe(steps=500), folder)
        events, rows = read_rows(out / "sync.jsonl"), read_rows(out / "metrics.jsonl")
    gaps = {e["name"]: round(e["gap"], 4) for e in events if e["event"] == "serving"}
    counts = Counter(event["event"] for event in events)
    print(counts)
    save("long-run", {"events": counts, "gaps": list(gaps.values()), "rewards": [round(r["reward"], 3) for r in rows]})

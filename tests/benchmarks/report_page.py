"""Writing and opening the report of an invented run ten times the published size."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.browser import chromium, find_chromium
from support.made_up_run import made_up_run
from support.results import save


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return round(time.perf_counter() - started, 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        out = made_up_run(Path(folder), steps=5000, groups=2, size=8, reply_bytes=3500, routed=130, eval_every=20)
        subprocess.run([sys.executable, "-m", "lorasync", "report", out], check=True)
        writing, page = resource.getrusage(resource.RUSAGE_CHILDREN), out / "report/report.html"
        figures = {
            "records_mb": round(sum(path.stat().st_size for path in out.glob("*.jsonl")) / 1e6),
            "page_mb": round(page.stat().st_size / 1e6, 1),
            "write_cpu_s": round(writing.ru_utime + writing.ru_stime, 1),
            "write_peak_mb": round(writing.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)),
        }
        with chromium(find_chromium()) as browser:
            browser.call("Performance.enable")
            figures["open_s"] = [seconds(browser.open, page) for _ in range(3)]
            used = {metric["name"]: metric["value"] for metric in browser.call("Performance.getMetrics")["metrics"]}
            figures["open_cpu_s"] = round(used["ProcessTime"] / 3, 2)  # of the tab's process
            figures["load_average"] = round(os.getloadavg()[0], 1)
            figures["search_s"] = seconds(browser.enter, "text", "not sure")
            figures["sample"] = browser.texts("#sample")[0]
    print(figures)
    save("report-page", figures)

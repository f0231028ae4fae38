"""Starts two replicas and a trainer as Hugging Face Jobs, at 15 dollars an hour.

The 500 steps need about --minutes 130. To resume, end the command with
    -- --resume_from_checkpoint /lora/RUN/checkpoint-N

It has only met a stand-in for the service. For real money use `lorasync run`.
"""

import argparse
import shlex
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, JobStage, Volume, get_token

PINS = "trl==1.14.2 transformers==5.27.1 peft==0.22.0 accelerate==1.16.0"
PINS += " datasets==5.2.0 huggingface_hub==2.8.0 kernels==0.19.3"
VLLM = """--host 0.0.0.0 --port 8000 --max-model-len 4096 --generation-config vllm
    --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 1 --max-loras 6
    --max-cpu-loras 24"""
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def train(api: HfApi, bucket: str, run: str, args: argparse.Namespace) -> str:
    """Start the Jobs, and return the stage in which the trainer ends."""
    files = [Path(__file__).with_name(name) for name in ("proxy.py", "train.py")]
    api.batch_bucket_files(bucket, add=[(file, f"{run}/{file.name}") for file in files])
    mount = partial(Volume, type="bucket", source=bucket, mount_path="/lora")
    start = partial(
        api.run_job,
        image="vllm/vllm-openai:v0.27.1",
        flavor="h200",
        volumes=[mount(read_only=True)],
        secrets={"HF_TOKEN": api.token},
        labels={"run": run},
        timeout=60 * args.minutes,  # ends the bill even if this machine is off
        scheduling_timeout="15m",
    )
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    proxy = "python3 proxy.py --port 8000 --token-env HF_TOKEN"
    for seed in range(2):
        command = ["vllm", "serve", args.model, *VLLM.split(), "--seed", str(seed)]
        job = start(name=f"replica-{seed}", command=command, env=env, expose=[8000])
        status = api.wait_for_job(job.id, stages=[JobStage.RUNNING]).status
        if status.stage != JobStage.RUNNING or not status.expose_urls:
            raise SystemExit(f"replica-{seed} did not start: see hf jobs logs {job.id}")
        proxy += f" --replica {status.expose_urls[0]}"

    script = f"""set -e
        python3 -m pip install --break-system-packages {PINS}
        cp /lora/{run}/*.py .
        {proxy} &
        exec python3 train.py --vllm_server_base_url http://127.0.0.1:8000 \
          --output_dir /lora/{run} {shlex.join(["--model", args.model, *args.flags])}"""
    job = start(name="trainer", command=["bash", "-c", script], volumes=[mount()])
    print(f"Follow the trainer with: hf jobs logs --follow {job.id}", flush=True)
    return api.wait_for_job(job.id, poll_interval=3).status.stage


def cancel(api: HfApi, run: str) -> None:
    """Find the Jobs by their label, since a submission's reply can be lost."""
    for number in SIGNALS:  # a second Ctrl-C must not stop this
        signal.signal(number, signal.SIG_IGN)
    for _ in range(90):
        with suppress(Exception):  # whatever failed is tried again
            jobs = api.list_jobs(labels={"run": run})
            alive = [j for j in jobs if j.status.stage in ("SCHEDULING", "RUNNING")]
            if not alive:
                return
            for job in alive:
                with suppress(Exception):
                    api.cancel_job(job_id=job.id)
                    print(f"Cancelling {job.id}", flush=True)
        time.sleep(1)
    raise SystemExit("Some Jobs may still be billed. Look with: hf jobs ls")


def ask(api: HfApi, minutes: int) -> None:
    """Show the price, and exit unless the user agrees."""
    (h200,) = [flavor for flavor in api.list_jobs_hardware() if flavor.name == "h200"]
    dollars = 3 * minutes * h200.unit_cost_usd
    print(f"Three H200s for {minutes} minutes cost up to {dollars:.2f} dollars.")
    print("The 500 steps need about 130 minutes.")
    with suppress(EOFError):
        if input("Start them? [y/N] ").strip().lower() in ("y", "yes"):
            return
    raise SystemExit("Nothing was started. With --yes, it does not ask.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, required=True, help="each Job's timeout")
    parser.add_argument("--model", default="Qwen/Qwen2.5-Math-1.5B")
    parser.add_argument("--yes", action="store_true", help="pay without being asked")
    parser.add_argument("flags", nargs="*", help="for train.py, after --")
    args = parser.parse_args()
    api, run = HfApi(token=get_token()), f"run-{time.time_ns()}"
    if not args.yes:
        ask(api, args.minutes)
    bucket = api.create_bucket("by-hand", private=True, exist_ok=True).bucket_id
    if not api.bucket_info(bucket).private:  # it was there already
        raise SystemExit(f"The bucket {bucket} is public. Make it private first.")
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in SIGNALS:  # each now raises KeyboardInterrupt
        signal.signal(number, signal.default_int_handler)
    if under_nohup:  # the run is meant to outlive its terminal
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        stage = train(api, bucket, run, args)
    finally:
        cancel(api, run)
    print(f"The trainer ended as {stage}. See hf://buckets/{bucket}/{run}")
    raise SystemExit(stage != JobStage.COMPLETED)

"""Everything to run on a machine with a GPU and no network: `python -m bench.gpu_check`.

It builds for the card at hand into build/gpu-check, and leaves the environment as it is.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "build" / "gpu-check" / "site"
PYTHON = sys.executable
LINES_SHOWN = 40
# The streaming kernels at the largest shape, and whole estimators on the MNIST CNN.
CHIEF_BENCHMARKS = (
    "(64x150 and (hmc_ or pgd_step or box_uniform or tilt_ or anneal_)) or test_bf16"
    " or (mnist and test_graphs)"
)


class Step(NamedTuple):
    name: str
    command: list[str]
    limit: float  # seconds, with room for cold compiles on a few cores
    is_shown: bool = False  # whether its output is printed even if it passes


class Verdict(NamedTuple):
    name: str
    outcome: str
    seconds: float


def stages(device: str) -> list[list[Step]]:
    """The steps of a stage run side by side. The last two need the machine to themselves."""
    install = [PYTHON, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
    pytest = [PYTHON, "-m", "pytest", "-q", "--only-device", device]
    workers = str(min(12, len(os.sched_getaffinity(0))))
    doctor = [PYTHON, "-m", "qnorm_cuda", "doctor", "--strict"]
    # Without torch's caching allocator, a write past a tensor's end is past an allocation's end.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", "kns=qnorm", "--tool"]
    tools = ("memcheck", "racecheck") if device == "cuda" else ()
    speeds = [*pytest, "bench/", "--benchmark-only", "-k", CHIEF_BENCHMARKS]
    return [
        [Step("build", [*install, "--upgrade", "--target", str(SITE), "."], 400)],
        [
            Step("doctor", doctor, 120, is_shown=True),
            Step("tests", [*pytest, "-n", workers, "--tb=short", "--durations=5"], 900),
            *(Step(tool, [*sanitizer, tool, *doctor], 300) for tool in tools),
        ],
        [Step("digits", [PYTHON, "-m", "bench.digits_on_device", device], 300, is_shown=True)],
        [Step("speeds", speeds, 600, is_shown=True)],
    ]


def run(step: Step, patience: float, logs: Path, environment: dict[str, str]) -> Verdict:
    start = time.monotonic()
    with (logs / f"{step.name}.log").open("w") as log:
        process = subprocess.Popen(
            step.command, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0
        )
        try:
            outcome = "FAILED" if process.wait(step.limit * patience) else "ok"
        except subprocess.TimeoutExpired:
            # Python's fault handler answers with every thread's traceback, in workers too.
            os.killpg(process.pid, signal.SIGABRT)
            process.wait()
            outcome = "TIMED OUT"
    print(f"--- {step.name}: {outcome}", flush=True)
    return Verdict(step.name, outcome, time.monotonic() - start)


def commit() -> str:
    command = "git describe --always --dirty"
    described = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def main() -> int:
    names = [step.name for stage in stages("cuda") for step in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--logs", type=Path, default=SITE.parent, metavar="DIR", help="for a log of each step")
    add("--steps", nargs="+", choices=names, default=names, help="run only these")
    add("--patience", type=float, default=1, help="multiplies the time limits")
    add("--rehearse", action="store_true", help="try the steps on the CPU")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. --rehearse tries the steps on the CPU.")

    environment = os.environ | {
        "TORCH_CUDA_ARCH_LIST": "native",
        "PYTHONPATH": os.pathsep.join([str(SITE), os.environ.get("PYTHONPATH", "")]),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    logs = arguments.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    done: dict[str, tuple[Step, Verdict]] = {}
    for stage in stages("cpu" if arguments.rehearse else "cuda"):
        chosen = [step for step in stage if step.name in arguments.steps]
        with ThreadPoolExecutor() as pool:
            verdicts = pool.map(lambda s: run(s, arguments.patience, logs, environment), chosen)
            done |= {s.name: (s, verdict) for s, verdict in zip(chosen, verdicts, strict=True)}

    for step, verdict in done.values():
        if step.is_shown or verdict.outcome != "ok":
            lines = (logs / f"{step.name}.log").read_text(errors="replace").splitlines()
            print(f"\n=== {step.name}", *lines[-LINES_SHOWN:], sep="\n")
    card = "No GPU (rehearsal)" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"\n{card}, torch {torch.__version__}, commit {commit()}; logs in {logs}")
    for _, verdict in done.values():
        print(f"  {verdict.name:12}{verdict.outcome:10}{verdict.seconds:5.0f} s")
    return int(any(verdict.outcome != "ok" for _, verdict in done.values()))


if __name__ == "__main__":
    sys.exit(main())

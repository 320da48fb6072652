"""Everything to run on a machine with a GPU and no network: `make gpu-check`.

It builds for the card at hand into build/gpu-check, and leaves the environment as it is.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "gpu-check"
PYTHON = sys.executable
# As much as fits the time limit: the streaming kernels at the largest shape, and the MNIST CNN.
CHIEF_BENCHMARKS = (
    "(64x150 and (hmc_ or pgd_step or box_uniform or tilt_draw))"
    " or (mnist and (test_graphs or test_estimator and paper))"
)


def steps(device: str) -> dict[str, tuple[list[str], int]]:
    """Each step's command and its limit in seconds. The limits add up to under 8 minutes."""
    install = [PYTHON, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
    pytest = [PYTHON, "-m", "pytest", "-q"]
    doctor = [PYTHON, "-m", "qnorm_cuda", "doctor", "--strict"]
    # Without torch's caching allocator, a write past a tensor's end is past an allocation's end.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--kernel-name", "kns=qnorm", "--tool"]
    benchmarks = [*pytest, "bench/", "--benchmark-only", "-k", CHIEF_BENCHMARKS]
    plan = {
        "build": ([*install, "--upgrade", "--target", str(FOLDER / "site"), "."], 70),
        "doctor": (doctor, 25),
        "tests": ([*pytest, "-n", "4", "--only-device", device], 200),
        "memcheck": ([*sanitizer, "memcheck", *doctor], 45),
        "racecheck": ([*sanitizer, "racecheck", *doctor], 45),
        "benchmarks": ([*benchmarks, "--only-device", device], 80),
    }
    return {k: v for k, v in plan.items() if device == "cuda" or not k.endswith("check")}


def run(name: str, command: list[str], limit: float, environment: dict[str, str]) -> str:
    log = FOLDER / f"{name}.log"
    with log.open("w") as file:
        try:
            code = subprocess.call(
                command, stdout=file, stderr=file, cwd=ROOT, env=environment, timeout=limit
            )
            verdict = "FAILED" if code else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
    lines = log.read_text().splitlines()
    print(f"--- {name}: {verdict}", flush=True)
    if verdict != "ok" or name in ("doctor", "benchmarks"):
        print("\n".join(lines[-40:]), flush=True)
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make gpu-check FLAGS=--rehearse` tries the steps on the CPU.")
    if not arguments.rehearse and not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH: add the CUDA toolkit's bin folder.")

    device = "cpu" if arguments.rehearse else "cuda"
    major, minor = (9, 0) if arguments.rehearse else torch.cuda.get_device_capability()
    environment = os.environ | {
        "TORCH_CUDA_ARCH_LIST": f"{major}.{minor}",
        "PYTHONPATH": os.pathsep.join([str(FOLDER / "site"), os.environ.get("PYTHONPATH", "")]),
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    table = []
    for name, (command, limit) in steps(device).items():
        start = time.monotonic()
        verdict = run(name, command, limit * arguments.patience, environment)
        table.append((name, verdict, time.monotonic() - start))
        if name == "build" and verdict != "ok":
            break

    card = "no GPU (rehearsal)" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"\n{card}, torch {torch.__version__}; logs in {FOLDER.relative_to(ROOT)}")
    for name, verdict, seconds in table:
        print(f"  {name:12}{verdict:10}{seconds:5.0f} s")
    return int(any(verdict != "ok" for _, verdict, _ in table))


if __name__ == "__main__":
    sys.exit(main())

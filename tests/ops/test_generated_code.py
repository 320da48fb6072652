"""What nvcc makes of the float32 kernels for sm_90, which can be read without a GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
# The kernels that stream rows of coordinates, with how many arrays each reads and writes.
STREAMING = {
    "affine_warp": (0, 1),  # the warps gather what they read
    "anneal_begin": (6, 7),
    "anneal_end": (6, 2),
    "anneal_turn": (12, 9),
    "box_uniform": (2, 1),
    "fit_step": (5, 2),
    "hmc_begin": (4, 4),
    "hmc_end": (4, 0),
    "hmc_leapfrog": (5, 2),
    "hmc_turn": (8, 4),
    "keep_worst": (1, 1),
    "pgd_step": (5, 1),
    "qnorm_tile": (1, 0),
    "spatial_warp": (0, 1),
    "tilt_draw": (3, 1),
    "tilt_log_density": (4, 0),
    "tilt_measure": (5, 0),
    "tilt_step": (5, 2),
    "tilt_update": (5, 2),
}
FLOAT32_KERNEL = re.compile(r"cuda\d+(\w+?)_kernelIf")

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.xdist_group("nvcc"),
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The PTX, and ptxas's report on it."""
    folder = tmp_path_factory.mktemp("ptx")
    includes = (f'#include "{path}"\n' for path in sorted(SOURCES.glob("cuda/*.cu")))
    (folder / "all.cu").write_text("".join(includes))
    command = ["nvcc", "-std=c++17", "-O3", f"-I{SOURCES}", "-arch=sm_90", "-cubin", "all.cu"]
    done = subprocess.run(
        [*command, "--keep", "-Xptxas=-v"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return (folder / "all.ptx").read_text(), done.stdout + done.stderr


def test_no_kernel_spills(compiled):
    reports = re.findall(
        r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes", compiled[1]
    )
    spills = {name: sizes for name, *sizes in reports if FLOAT32_KERNEL.search(name)}
    assert len(spills) > len(STREAMING)
    assert {name for name, sizes in spills.items() if sizes != ["0", "0"]} == set()


def test_streaming_kernels_move_every_array_16_bytes_at_a_time(compiled):
    found = {
        named[1]: tuple(
            len(re.findall(rf"{way}\.global\S*\.v4\.[fb]32", body)) for way in ("ld", "st")
        )
        for body in compiled[0].split(".entry ")
        if (named := FLOAT32_KERNEL.search(body.partition("(")[0]))
    }
    assert {name: counts for name, counts in found.items() if any(counts)} == STREAMING

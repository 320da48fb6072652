"""What setup.py makes of each nvcc and GPU, which are scripts here. Nothing is compiled."""

import os
import runpy
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parent.parent
KNOWN_ARCHITECTURES = [50, 70, 75, 80, 86, 90]


@pytest.fixture(scope="module")
def setup():
    with mock.patch("setuptools.setup"):
        return runpy.run_path(str(ROOT / "setup.py"))


@pytest.fixture
def plan(setup, tmp_path):
    """The build file for a machine with this nvcc and these GPUs. None has no nvidia-smi."""

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def plan(release=(12, 4), gpus=None, asked=None):
        version = "Cuda compilation tools, release {0}.{1}, V{0}.{1}.119".format(*release)
        listed = " ".join(f"compute_{number}" for number in KNOWN_ARCHITECTURES)
        answers = f"--version) echo '{version}';; --list-gpu-arch) printf '%s\\n' {listed};;"
        program("nvcc", f"case $1 in {answers} esac")
        program("c++", "echo a compiler")
        if gpus is not None:
            program("nvidia-smi", f"printf '%s\\n' {shlex.join(gpus)}")
        environment = {"PATH": str(tmp_path)} | ({"TORCH_CUDA_ARCH_LIST": asked} if asked else {})
        with mock.patch.dict(os.environ, environment, clear=True):
            return setup["ninja_file"](["c++"], tmp_path)

    return plan


def targets(build_file):
    flags = (word for word in build_file.split() if word.startswith(("-gencode=", "-arch=")))
    return [flag.rpartition("=")[2] for flag in flags]


def test_an_old_nvcc_gets_the_cpu_kernels_and_the_reason(plan, setup, capsys):
    build_file = plan(release=(11, 5))
    reason = "{}.{} or newer is needed, but there was nvcc release 11.5".format(
        *setup["OLDEST_NVCC"]
    )
    assert f"Building the CPU kernels alone: {reason}" in capsys.readouterr().err
    assert f'QNORM_CUDA_BUILD="none: {reason}' in build_file  # which `doctor` prints
    assert "build hmc.cpp.o" in build_file
    assert ".cu.o" not in build_file
    assert "cudart" not in build_file


def test_the_oldest_nvcc_gets_the_cuda_kernels(plan, setup):
    assert "build hmc.cu.o" in plan(release=setup["OLDEST_NVCC"])


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (["8.6"], None, ["sm_86", "compute_86"]),
        (["8.6"], "native", ["sm_86", "compute_86"]),
        (["9.0", "8.0", "9.0"], None, ["sm_80", "compute_80", "sm_90", "compute_90"]),
        (["12.0"], None, ["sm_90", "compute_90"]),
        (["8.6"], "7.5;9.0+PTX", ["sm_75", "sm_90", "compute_90"]),
        (None, "native", ["sm_75", "compute_75"]),
        (None, None, ["all-major"]),
        (["No devices were found"], None, ["all-major"]),
    ],
    ids=[
        "a GPU",
        "native with a GPU",
        "several GPUs",
        "a GPU newer than nvcc",
        "a list overrides the GPU",
        "native with none",
        "plain with none",
        "a driver with none",
    ],
)
def test_the_choice_of_architectures(plan, gpus, asked, expected):
    assert targets(plan(gpus=gpus, asked=asked)) == expected


def test_an_architecture_by_name_is_refused(plan):
    with pytest.raises(SystemExit, match="has 'Ampere': use numbers"):
        plan(asked="Ampere")


def test_nvcc_is_never_given_the_functional_header(tmp_path):
    """Some releases cannot compile it. Other standard headers include it, so ask the compiler."""
    (tmp_path / "cuda_runtime.h").touch()
    command = ["g++", "-std=c++17", "-M", "-D__CUDACC__", f"-I{tmp_path}", f"-I{ROOT / 'csrc'}"]
    listed = subprocess.check_output([*command, "-xc++", *ROOT.glob("csrc/cuda/*.cu")], text=True)
    headers = {Path(word).name for word in listed.split()}
    assert {"registry.h", "map"} <= headers
    assert "functional" not in headers

"""Installs from an sdist, with whole, partial and broken toolchains."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qnorm_cuda.ops import native

ROOT = Path(__file__).parent.parent
# The new install comes first on the path, and may not borrow the kernels of the tested one.
PROGRAM = """
import pathlib, sys
sys.path += sys.argv[1:]
if not list(pathlib.Path(sys.argv[1]).glob("_qnorm_cuda*")):
    sys.modules["_qnorm_cuda"] = None
import torch, qnorm_cuda
from qnorm_cuda.cli import main
assert qnorm_cuda.__file__.startswith(sys.argv[1])
found = qnorm_cuda.ps_hmc(torch.nn.Linear(5, 3), torch.rand(2, 5), torch.tensor([0, 1]), 10)
print("ran on", found.backend)
main(["doctor"])
"""

pytestmark = pytest.mark.xdist_group("install")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "project"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))
    program = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=copy, check=True, capture_output=True)
    return next(copy.glob("dist/*.tar.gz"))


def install(sdist, folder, **environment):
    command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    command += ["--no-cache-dir", "--target", folder, sdist]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def use(folder):
    paths = [path for path in sys.path if "-packages" in path]
    command = [sys.executable, "-I", "-S", "-c", PROGRAM, folder, *paths]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_this_build_has_cuda_kernels_if_nvcc_is_here():
    if not shutil.which("nvcc") or os.environ.get("QNORM_CUDA") == "0":
        pytest.skip("built without nvcc")
    kernels = native.extension().kernels
    assert {name.replace("cpu.", "cuda.") for name in kernels if name.startswith("cpu.")} < set(
        kernels
    )


def test_without_nvcc_the_cpu_kernels_are_built(sdist, tmp_path):
    done = install(sdist, tmp_path, CUDA_HOME=str(tmp_path), CXXFLAGS="-O0")
    assert done.returncode == 0, done.stderr
    printed = use(tmp_path)
    assert "ran on native" in printed
    assert "none: CUDA_HOME had no bin/nvcc" in printed


def test_without_a_compiler_the_twin_runs_and_says_so(sdist, tmp_path):
    done = install(sdist, tmp_path, CXX="no-such-compiler")
    assert done.returncode == 0, done.stderr
    printed = use(tmp_path)
    assert "ran on torch" in printed
    assert "QNormWarning: The native kernels cannot run on cpu: no kernels were built" in printed


def test_a_compile_error_fails_the_install(sdist, tmp_path):
    done = install(sdist, tmp_path, QNORM_CUDA="0", CXXFLAGS="-include no-such-header.h")
    assert done.returncode != 0
    assert "The kernels failed to compile" in done.stdout + done.stderr

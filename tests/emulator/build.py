"""Compiles the real .cu files for the host, into a module with the usual Python interface."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
# As nvcc does for a GPU. module.cpp gets these too: it includes math/scalar.h, whose templates must
# not have two definitions in one module.
AS_DEVICE_CODE = ["-D__CUDACC__", "-D__CUDA_ARCH__=900", "-include", "cuda_runtime.h"]


def build(sanitized):
    folder = ROOT / "build" / ("emulator-sanitized" if sanitized else "emulator")
    folder.mkdir(parents=True, exist_ok=True)
    includes = [HERE, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include")]
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += ['-DQNORM_CPU_BUILD="none"', '-DQNORM_CUDA_BUILD="emulated"']
    flags += [*AS_DEVICE_CODE, *(f"-I{path}" for path in includes)]
    checks = shlex.join(SANITIZERS if sanitized else [])
    sources = [ROOT / "csrc/module.cpp", HERE / "emulator.cpp", *sorted(HERE.glob("*.cu"))]
    sources += sorted(ROOT.glob("csrc/cuda/*.cu"))
    lines = [
        "rule compile",
        f"  command = g++ {shlex.join(flags)} $extra -MD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = g++ -shared {checks} $in -o $out",
        f"build module.so: link {' '.join(f'{source.name}.o' for source in sources)}",
    ]
    for source in sources:
        lines.append(f"build {source.name}.o: compile {os.path.relpath(source, folder)}")
        if source.name != "module.cpp":
            lines.append(f"  extra = -O1 {checks if source.suffix == '.cu' else ''}")
    with FileLock(folder / "lock"):
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", folder], check=True)
    return folder / "module.so"


@functools.cache
def emulated_kernels():
    path = os.environ.get("QNORM_EMULATOR_MODULE") or build(sanitized=False)
    spec = importlib.util.spec_from_file_location("emulated._qnorm_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernels


def sanitized_environment():
    """For a new Python process whose emulated kernels run under ASan and UBSan."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "QNORM_EMULATOR_MODULE": str(build(sanitized=True)),
        "LD_PRELOAD": ":".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "CUDA_VISIBLE_DEVICES": "",
    }

"""Builds the kernels with ninja: C++ wherever there is a compiler, CUDA wherever there is nvcc.

The extension does not link libtorch, so one build serves every supported torch version.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
# The two -fno flags let loops with square roots and selects vectorise. They change no result.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
# GCC would copy the code after each clamp for the clamped case, and a vector loop runs both copies.
GCC_FLAGS = ["-fno-thread-jumps", "-fno-tree-pre"]
COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCES}"]
OLDEST_NVCC = (12, 0)
OLDEST_ARCHITECTURE = 7.5  # that every supported nvcc has
ARCHITECTURE = re.compile(r"(\d+)\.(\d[af]?)(\+PTX)?")


def find_compiler() -> list[str] | None:
    if sys.platform == "win32":
        return None
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    return None


def find_nvcc() -> tuple[str | None, str]:
    """A usable nvcc and its release, or None and the reason."""
    if os.environ.get("QNORM_CUDA") == "0":
        return None, "QNORM_CUDA=0 was set"
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=Path(home, "bin"))
    else:
        nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        return None, "CUDA_HOME had no bin/nvcc" if home else "nvcc was not found"
    release = re.findall(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))[0]
    name = "nvcc release {}.{}".format(*release)
    if tuple(map(int, release)) < OLDEST_NVCC:
        return None, "{}.{} or newer is needed, but there was ".format(*OLDEST_NVCC) + name
    return nvcc, name


def visible_architectures() -> list[str]:
    """Of the GPUs in this machine, as in ["8.6", "9.0"]."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    return sorted(set(re.findall(r"^\d+\.\d$", listed, re.MULTILINE)))


def choose_architectures(nvcc: str) -> list[str]:
    """Empty for all the major ones, since a machine with no GPU may be building for a cluster."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if asked not in ("", "native"):
        return asked.replace(";", " ").split()
    numbers = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
    known = [f"{number // 10}.{number % 10}" for number in sorted(map(int, numbers))]
    # The driver compiles PTX for any later GPU, even one that this nvcc has not heard of.
    oldest = next(each for each in known if float(each) >= OLDEST_ARCHITECTURE)
    chosen = [
        max((each for each in known if float(each) <= float(visible)), key=float, default=oldest)
        for visible in visible_architectures()
    ]
    return [f"{each}+PTX" for each in dict.fromkeys(chosen or ([oldest] if asked else []))]


def architecture_flags(architectures: list[str]) -> list[str]:
    flags = []
    for entry in architectures:
        if not (match := ARCHITECTURE.fullmatch(entry)):
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}: use numbers, as in '8.0;9.0+PTX'")
        number = match[1] + match[2]
        codes = ["sm", "compute"] if match[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    return flags or ["-arch=all-major"]


def output_of(*command: str) -> str:
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def has_openmp(compiler: list[str], folder: Path) -> bool:
    command = [*compiler, "-fopenmp", "-xc++", "-", "-o", str(folder / "openmp_probe")]
    return subprocess.run(command, input=b"int main() {}", capture_output=True).returncode == 0


def cuda_runtime_flags(nvcc: str) -> list[str]:
    """Asks nvcc for its toolkit, since the nvcc on the PATH may be a wrapper script."""
    plan = output_of(nvcc, "--dryrun", "-c", "probe.cu")
    folders = re.findall(r'-L([^"\s]+)', plan)
    folders += [f"{top.strip()}/lib" for top in re.findall(r"#\$ TOP=(.*)", plan)]
    libraries = ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    return [f"-L{folder}" for folder in folders if not folder.endswith("stubs")] + libraries


def ninja_file(compiler: list[str], folder: Path) -> str:
    import pybind11

    def rule(name: str, command: list[str], files: str) -> str:
        return f"rule {name}\n  command = {shlex.join(command).replace('$', '$$')} {files}\n"

    def compile_rule(name: str, command: list[str]) -> str:
        return rule(name, command, "-MD -MF $out.d -c $in -o $out") + "  depfile = $out.d\n"

    threaded = has_openmp(compiler, folder)
    cpu_build = output_of(*compiler, "--version").splitlines()[0]
    cpu_build += ", OpenMP" if threaded else ", one thread (the compiler has no OpenMP)"
    nvcc, about_nvcc = find_nvcc()
    sources = [SOURCES / "module.cpp", *sorted(SOURCES.glob("cpu/*.cpp"))]
    link = ["-shared", *(["-fopenmp"] if threaded else [])]
    link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link += ["-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else []
    text = ""
    if nvcc:
        architectures = choose_architectures(nvcc)
        cuda_build = f"{about_nvcc} for {' '.join(architectures) or 'all major architectures'}"
        sources = sorted(SOURCES.glob("cuda/*.cu")) + sources
        link += cuda_runtime_flags(nvcc)
        host = [f"-Xcompiler={flag}" for flag in HOST_FLAGS]
        host += [f"-ccbin={compiler[-1]}"] if os.environ.get("CXX") else []
        text += compile_rule("cu", [nvcc, *COMMON_FLAGS, *host, *architecture_flags(architectures)])
    else:
        cuda_build = f"none: {about_nvcc} at install time"
        print(f"Building the CPU kernels alone: {about_nvcc}.", file=sys.stderr)

    flags = [*COMMON_FLAGS, *HOST_FLAGS, "-fopenmp" if threaded else "-fopenmp-simd"]
    binding = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    binding += [f'-DQNORM_CPU_BUILD="{cpu_build}"', f'-DQNORM_CUDA_BUILD="{cuda_build}"']
    flags += GCC_FLAGS if "Free Software" in output_of(*compiler, "--version") else []
    flags += shlex.split(os.environ.get("CXXFLAGS", ""))
    text += compile_rule("cpp", [*compiler, *flags])
    text += compile_rule("binding", [*compiler, *flags, *binding])
    text += rule("link", compiler, f"$in {shlex.join(link)} -o $out")
    for source in sources:
        escaped = re.sub(r"[$ :]", r"$\g<0>", str(source))
        kind = "binding" if source.name == "module.cpp" else source.suffix[1:]
        text += f"build {source.name}.o: {kind} {escaped}\n"
    return text + f"build module.so: link {' '.join(f'{s.name}.o' for s in sources)}\n"


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import ninja

        assert COMPILER
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(COMPILER, folder))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        if subprocess.run([program, "-C", str(folder), *jobs]).returncode:
            sys.exit("The kernels failed to compile: see above. QNORM_CUDA=0 leaves out CUDA's.")
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module.so", destination)


COMPILER = find_compiler()
if not COMPILER:
    print("No C++ compiler was found: qnorm_cuda will use its torch twin.", file=sys.stderr)

# A top-level module, so that Python finds it even when a checkout shadows the installed package.
setup(
    ext_modules=[Extension("_qnorm_cuda", ["csrc/module.cpp"])] if COMPILER else [],
    cmdclass={"build_ext": BuildWithNinja},
)

"""Builds the simulated device."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "sim"


@functools.cache
def library() -> Path:
    """The path of the library, brought up to date first."""
    # An environment that was never activated may still hold cmake and ninja.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not shutil.which("cmake", path=path):
        raise RuntimeError("Building the simulated device needs CMake: pip install cmake ninja")

    def cmake(*arguments):
        done = subprocess.run(
            ["cmake", *arguments], env={**os.environ, "PATH": path}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"The simulated device did not build:\n{done.stdout}{done.stderr}")

    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any((BUILD / name).exists() for name in ("build.ninja", "Makefile")):
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DCONVTUNE_EXTENSION=OFF"]
            options += ["-DCONVTUNE_TESTS=ON"]
            if shutil.which("ninja", path=path):
                options += ["-GNinja"]
            if shutil.which("ccache", path=path):
                options += ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"]
            cmake("-S", ROOT, "-B", BUILD, *options)
        cmake("--build", BUILD, "--target", "convtune_sim", "--parallel", str(os.cpu_count() or 1))
    return BUILD / "libconvtune_sim.so"

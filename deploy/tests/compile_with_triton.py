"""Run in the image: does what Triton does before its first launch, and prints the files of its cache."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from compile_kernels import AbsentGpu, configurations
from triton.backends.nvidia import driver


def write_empty_driver(folder):
    """The container toolkit would bring libcuda. For linking, the names of its functions are enough."""
    header = (Path(driver.dirname) / "include" / "cuda.h").read_text()
    source = "".join(f"void {name}(void) {{}}\n" for name in set(re.findall(r"\bcu[A-Z]\w+", header)))
    library = f"{folder}/libcuda.so.1"
    command = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


with tempfile.TemporaryDirectory(dir="/data") as folder:
    write_empty_driver(folder)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    ctypes.CDLL(f"{folder}/libcuda.so.1")
    assert callable(driver.CudaUtils().load_binary)

triton.runtime.driver.set_active(AbsentGpu(90))
kernel, arguments, options = next(iter(configurations(90).values()))
kernel.run(*arguments, grid=(1,), warmup=True, **options)
print(*Path(triton.knobs.cache.dir).rglob("*.*"))

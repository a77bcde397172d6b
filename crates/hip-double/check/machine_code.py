"""What AMD's compiler makes of a recorded kernel."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

LARGE_REGISTER_FILE = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
MAX_SHARED = 64 * 1024
SIMDS = 4  # in an RDNA workgroup processor, and in a CDNA compute unit


@dataclass(frozen=True, order=True)
class Kernel:
    name: str
    variant: str
    target: str
    threads: int
    dynamic_shared: int
    path: Path


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: str
    address: int


@dataclass(frozen=True)
class Code:
    vgprs: int
    sgprs: int
    spills: int
    scratch: int
    shared: int
    wave_size: int
    instructions: list[Instruction]

    def count(self, prefix: str) -> int:
        return sum(instruction.name.startswith(prefix) for instruction in self.instructions)


def read_record(path: Path) -> Kernel:
    try:
        launch = json.loads(path.read_text().partition("\n")[0].removeprefix("//"))
        name, recorded, threads, shared = (
            launch[key] for key in ("name", "target", "threads", "shared")
        )
    except (ValueError, KeyError, TypeError):
        sys.exit(f"check-amd-code: {path} is not a recorded kernel; move it away")
    variant = path.stem.rpartition("-")[2][:8]
    return Kernel(name, variant, recorded, threads, shared, path)


def run_llvm(tool: str, option: str, code_object: bytes) -> str:
    program = Path(os.environ["HIP_DOUBLE_CLANG"]).with_name(tool)
    result = subprocess.run(
        [program, option, "-"], input=code_object, stdout=subprocess.PIPE, check=True
    )
    return result.stdout.decode()


def compile_kernel(kernel: Kernel) -> Code | str:
    """Gives the code, or the compiler's complaint."""
    source = kernel.path.read_bytes().partition(b"\n")[2]
    command = [sys.executable, str(Path(__file__).with_name("compile_kernel.py")), kernel.target]
    result = subprocess.run(command, input=source, capture_output=True, check=False)
    if result.returncode != 0:
        return result.stderr.decode(errors="replace").strip() or "the compiler crashed"

    entries = re.split(r"(?m)^  - ", run_llvm("llvm-readelf", "--notes", result.stdout))
    notes = next(
        entry for entry in entries if re.search(rf"(?m)^    \.name: +{kernel.name}$", entry)
    )
    number = {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\n", notes)}
    listing = run_llvm("llvm-objdump", "-d", result.stdout)
    lines = re.findall(r"(?m)^\t(\w+) *(.*?) *// ([0-9A-F]+):", listing)
    return Code(
        vgprs=number["vgpr_count"],
        sgprs=number["sgpr_count"],
        spills=number["vgpr_spill_count"] + number["sgpr_spill_count"],
        scratch=number["private_segment_fixed_size"],
        shared=number["group_segment_fixed_size"] + kernel.dynamic_shared,
        wave_size=number["wavefront_size"],
        instructions=[Instruction(name, rest, int(at, 16)) for name, rest, at in lines],
    )


def occupancy(kernel: Kernel, code: Code) -> str:
    """Waves on a SIMD, out of its most, with as many whole blocks as there is room for."""
    if code.wave_size == 64:
        most, registers, granule, shared = 8, 512, 8, MAX_SHARED
    elif kernel.target in LARGE_REGISTER_FILE:
        most, registers, granule, shared = 16, 1536, 24, 2 * MAX_SHARED
    else:
        most, registers, granule, shared = 16, 1024, 16, 2 * MAX_SHARED
    by_registers = min(most, registers // granule // math.ceil(max(code.vgprs, 1) / granule))
    waves_in_block = math.ceil(kernel.threads / code.wave_size)
    blocks = min(SIMDS * by_registers // waves_in_block, shared // max(code.shared, 1))
    return f"{blocks * waves_in_block / SIMDS:g}/{most}"

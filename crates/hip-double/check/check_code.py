"""Prints what AMD's compiler makes of recorded kernels, and fails on poor code.

A kernel recorded on an RDNA3 or RDNA4 card is compiled for every target of that generation.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

GENERATIONS = (("gfx1100", "gfx1101", "gfx1102", "gfx1103"), ("gfx1200", "gfx1201"))
LARGE_REGISTER_FILE = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
MAX_SHARED = 64 * 1024
SIMDS = 4  # in an RDNA workgroup processor, and in a CDNA compute unit
COUNTED = ("v_wmma", "v_dot4")
COLUMNS = (
    "kernel",
    "variant",
    "target",
    "threads",
    "vgprs",
    "sgprs",
    "spills",
    "scratch",
    "shared",
    "waves",
)


@dataclass(frozen=True, order=True)
class Kernel:
    name: str
    variant: str
    target: str
    threads: int
    dynamic_shared: int
    path: Path


@dataclass(frozen=True)
class Code:
    vgprs: int
    sgprs: int
    spills: int
    scratch: int
    shared: int
    wave_size: int
    instructions: list[str]

    def count(self, prefix: str) -> int:
        return sum(instruction.startswith(prefix) for instruction in self.instructions)


@dataclass(frozen=True)
class Expectation:
    kernels: re.Pattern[str]
    instruction: str


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


def expectation(text: str) -> Expectation:
    kernels, _, instruction = text.rpartition("=")
    if not kernels or not instruction:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form attention=v_wmma")
    return Expectation(pattern(kernels), instruction)


def read_record(path: Path) -> list[Kernel]:
    try:
        launch = json.loads(path.read_text().partition("\n")[0].removeprefix("//"))
        name, recorded, threads, shared = (
            launch[key] for key in ("name", "target", "threads", "shared")
        )
    except (ValueError, KeyError, TypeError):
        sys.exit(f"check-amd-code: {path} is not a recorded kernel; move it away")
    targets = next(
        (generation for generation in GENERATIONS if recorded in generation), (recorded,)
    )
    variant = path.stem.rpartition("-")[2][:8]
    return [Kernel(name, variant, target, threads, shared, path) for target in targets]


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
    return Code(
        vgprs=number["vgpr_count"],
        sgprs=number["sgpr_count"],
        spills=number["vgpr_spill_count"] + number["sgpr_spill_count"],
        scratch=number["private_segment_fixed_size"],
        shared=number["group_segment_fixed_size"] + kernel.dynamic_shared,
        wave_size=number["wavefront_size"],
        instructions=re.findall(r"(?m)^\t(\w+)", run_llvm("llvm-objdump", "-d", result.stdout)),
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


def problems(kernel: Kernel, code: Code | str, expectations: list[Expectation]) -> list[str]:
    if isinstance(code, str):
        return [f"does not compile: {code}"]
    found = []
    if code.spills:
        found.append(f"spills {code.spills} registers")
    if code.scratch:
        found.append(f"uses {code.scratch} bytes of scratch")
    if code.shared > MAX_SHARED:
        found.append(f"needs {code.shared} bytes of shared memory, and a block has {MAX_SHARED}")
    # Older cards take the portable kernels, of which nothing is expected.
    if any(kernel.target in generation for generation in GENERATIONS):
        expected = (it.instruction for it in expectations if it.kernels.search(kernel.name))
        found += [
            f"has no {instruction}" for instruction in expected if not code.count(instruction)
        ]
    return found


def row(kernel: Kernel, code: Code) -> list[str]:
    numbers = (kernel.threads, code.vgprs, code.sgprs, code.spills, code.scratch, code.shared)
    cells = (kernel.name, kernel.variant, kernel.target, *numbers, occupancy(kernel, code))
    return [str(cell) for cell in (*cells, *map(code.count, COUNTED))]


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-amd-code", description=__doc__)
    parser.add_argument("folder", type=Path, help="what HIP_DOUBLE_RECORD named")
    parser.add_argument(
        "--only", type=pattern, default="", metavar="REGEX", help="check only these kernels"
    )
    parser.add_argument(
        "--expect",
        type=expectation,
        action="append",
        default=[],
        metavar="REGEX=INSTRUCTION",
        help="on RDNA3 and RDNA4, these kernels must have an instruction that starts so",
    )
    options = parser.parse_args()

    recorded = [
        kernel for path in sorted(options.folder.glob("*.hip")) for kernel in read_record(path)
    ]
    distinct = {(it.variant, it.target): it for it in recorded if options.only.search(it.name)}
    kernels = sorted(distinct.values())
    if not kernels:
        parser.error(
            f"no kernel to check in {options.folder}; set HIP_DOUBLE_RECORD for scripts/on-amd"
        )
    for it in options.expect:
        if not any(it.kernels.search(kernel.name) for kernel in kernels):
            parser.error(f"no kernel that is checked matches --expect {it.kernels.pattern}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(zip(kernels, pool.map(compile_kernel, kernels), strict=True))
    print_table(
        [[*COLUMNS, *COUNTED], *(row(it, code) for it, code in results if isinstance(code, Code))]
    )
    failures = [
        f"error: {kernel.name} ({kernel.path}) on {kernel.target} {problem}"
        for kernel, code in results
        for problem in problems(kernel, code, options.expect)
    ]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()

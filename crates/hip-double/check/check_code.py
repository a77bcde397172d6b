"""Prints what AMD's compiler makes of recorded kernels, and fails on poor code.

A kernel recorded on an RDNA3 or RDNA4 card is compiled for every target of that generation.
"""

import argparse
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from machine_code import MAX_SHARED, Code, Kernel, compile_kernel, occupancy, read_record

GENERATIONS = (
    ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"),
    ("gfx1200", "gfx1201"),
)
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


def on_each_target(kernel: Kernel, wanted: re.Pattern[str]) -> list[Kernel]:
    targets = next((it for it in GENERATIONS if kernel.target in it), (kernel.target,))
    return [replace(kernel, target=target) for target in targets if wanted.search(target)]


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
        "--targets", type=pattern, default="", metavar="REGEX", help="compile only for these"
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
        kernel
        for path in sorted(options.folder.glob("*.hip"))
        for kernel in on_each_target(read_record(path), options.targets)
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

"""Counts the instructions in the hot kernels' loops, and fails where they exceed a budget.

The kernels are the default shapes at Llama 3 8B's widths. The figures are counts, not speeds.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from machine_code import Code, Instruction, Kernel, compile_kernel, occupancy, read_record


@dataclass(frozen=True)
class Card:
    """By its maker's figures."""

    target: str
    compute_units: int
    gigahertz: float
    gigabytes_per_second: float
    wmma_cycles: int

    def budget(self, size: float) -> float:
        """The instructions that a lane has time for while the memory brings `size` bytes."""
        return 64 * self.compute_units * self.gigahertz * size / self.gigabytes_per_second


CARDS = (
    Card("gfx1100", 96, 2.5, 960, 32),
    Card("gfx1151", 40, 2.9, 256, 32),
    Card("gfx1201", 64, 2.97, 640, 16),
)


@dataclass(frozen=True)
class Work:
    label: str
    # The start of one case of the self-test, after its "shape 1 of the".
    case: str
    kernel: str
    # Marks the loops that count.
    instruction: str
    # A little above today's instructions for 32 values, so that a regression fails.
    ceiling: int
    # The bytes of 32 values, where memory should be the bound.
    size: float | None = None
    # Elsewhere, the least of the arithmetic's cycles that WMMA must have.
    share: float = 0


WORKS = (
    Work("Decode product, Q4_K", "decode product: product, Q4_K", "resident", "v_dot4", 85, 18),
    Work("Decode product, Q6_K", "decode product: product, Q6_K", "resident", "v_dot4", 130, 26.25),
    Work("Decode attention", "prefill attention", "decode_attention", "v_fma_mix", 390, 64),
    Work("Prefill product, Q4_K", "prefill product", "matrix_matrix", "v_wmma", 300, share=0.7),
    Work("Prefill attention", "prefill attention", "prefill_attention", "v_wmma", 90, share=0.6),
)
COLUMNS = (
    "Kernel",
    "Target",
    "Instructions for 32 values",
    "Budget",
    "Loads, by bits",
    "Waits",
    "Registers",
    "Waves",
    "WMMA",
)

Loop = list[Instruction]


def count(loop: Loop, *prefixes: str) -> int:
    return sum(instruction.name.startswith(prefixes) for instruction in loop)


def loops(code: Code, marker: str) -> list[Loop]:
    """Shortest first. A branch's operand is a signed count of words, printed without its sign."""
    found = []
    for branch in code.instructions:
        if "branch" in branch.name and int(branch.operands) >= 1 << 15:
            start = branch.address + 4 + 4 * (int(branch.operands) - (1 << 16))
            found.append([it for it in code.instructions if start <= it.address <= branch.address])
    return sorted((loop for loop in found if count(loop, marker)), key=len)


def load_widths(loop: Loop) -> Counter[int]:
    loads = (re.fullmatch(r"global_load_\D*(?:d16_\D*)?(\d+)", it.name) for it in loop)
    return Counter(int(load[1]) for load in loads if load)


def values(loop: Loop, work: Work, tokens: int) -> float:
    """The weights or cached values that one pass serves, for each lane."""
    if work.instruction == "v_dot4":
        return 4 * count(loop, "v_dot4")
    if work.instruction == "v_wmma":
        return count(loop, "v_wmma") * 16 * 16 / 32 / (tokens / 16)
    return sum(bits * loads for bits, loads in load_widths(loop).items()) / 16


def wmma_share(loop: Loop, card: Card) -> float:
    wmma = count(loop, "v_wmma")
    # A transcendental takes four cycles, and any other operation one.
    others = count(loop, "v_") - wmma + 3 * count(loop, "v_exp", "v_rcp")
    return wmma * card.wmma_cycles / (wmma * card.wmma_cycles + others)


def record(portfire: str, work: Work, target: str, folder: Path) -> tuple[Kernel, int]:
    """Runs the work's case, and gives its kernel and the tokens that share a value."""
    command = [portfire, "selftest", "--device", "hip", "--only", f"shape 1 of the {work.case}"]
    environment = os.environ | {"HIP_DOUBLE_CARDS": target, "HIP_DOUBLE_RECORD": str(folder)}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if ran.returncode != 0:
        sys.exit(f"{work.label} fails its self-test on {target}:\n{ran.stdout}{ran.stderr}")
    kernels = [read_record(path) for path in sorted(folder.glob("*.hip"))]
    tokens = re.search(r"tokens (\d+)\)", ran.stdout)
    return next(it for it in kernels if work.kernel in it.name), int(tokens[1]) if tokens else 16


def measure(portfire: str, work: Work, card: Card, folder: Path) -> tuple[list[str], list[str]]:
    """Gives a row of the table, and its faults. Of nested loops, the worst stands for all."""
    kernel, tokens = record(portfire, work, card.target, folder)
    code = compile_kernel(kernel)
    if isinstance(code, str):
        sys.exit(f"{work.label} does not compile for {card.target}: {code}")
    nest = loops(code, work.instruction)
    if not nest:
        sys.exit(f"{work.label} has no loop of {work.instruction} on {card.target}")
    instructions = max(32 * len(loop) / values(loop, work, tokens) for loop in nest)
    share = min(wmma_share(loop, card) for loop in nest)
    budget = card.budget(work.size) if work.size else None

    faults = []
    if instructions > work.ceiling or (budget and instructions > budget * 2 / 3):
        faults.append(f"takes {instructions:.0f} instructions for 32 values")
    if share < work.share:
        faults.append(f"gives WMMA only {share:.0%} of its cycles")
    widths = sorted(load_widths(nest[-1]).items(), reverse=True)
    row = [
        work.label,
        card.target,
        f"{instructions:.0f}",
        f"{budget:.0f}" if budget else "",
        ", ".join(f"{loads} of {bits}" for bits, loads in widths),
        str(count(nest[-1], "s_wait")),
        str(code.vgprs),
        occupancy(kernel, code),
        f"{share:.0%}" if share else "",
    ]
    return row, [f"error: {work.label} on {card.target} {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/count-amd-loops", description=__doc__)
    parser.add_argument("portfire", help="the command, such as target/release/portfire")
    portfire, failures = parser.parse_args().portfire, []
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * 2}{' ---: |' * (len(COLUMNS) - 2)}")
    for work in WORKS:
        for card in CARDS:
            with tempfile.TemporaryDirectory() as folder:
                row, faults = measure(portfire, work, card, Path(folder))
            print(f"| {' | '.join(row)} |")
            failures += faults
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()

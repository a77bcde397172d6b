"""Compares the memory that the emulator leaves with the memory that the double left."""

import math
import re
import struct
from dataclasses import dataclass, field

from dumped_launch import Allocation, Launch

# The difference that rounding explains, as a share of the root mean square of an output. The two
# sum in different orders and fuse different products. Any other type must agree in every bit.
TOLERANCES = {"f": 1e-4, "e": 4e-3}
EXACT = "B"


@dataclass
class Comparison:
    values: int = 0
    worst: float = 0.0
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class Output:
    address: int
    argument: int
    format: str  # as `struct` names types


def find_outputs(launch: Launch) -> list[Output]:
    """The pointers that a kernel may write through. Only the source says what they point to."""
    signature = launch.source.rpartition(f"{launch.name}(")[2].partition(")")[0]
    outputs = []
    for index, declaration in enumerate(signature.split(",")):
        pointee, star, _ = declaration.strip().partition("*")
        if star and not re.search(r"\bconst\b", pointee):
            kind = "f" if pointee.startswith("float") else "e" if "half" in pointee else EXACT
            outputs.append(Output(int.from_bytes(launch.arguments[index], "little"), index, kind))
    return sorted(outputs)


def compare_output(
    output: Output, before: bytes, want: bytes, got: bytes, into: Comparison
) -> None:
    size = struct.calcsize(output.format)
    written = {
        at // size: [struct.unpack_from(output.format, it, at)[0] for it in (want, got)]
        for at in range(0, len(before) - size + 1, size)
        if not before[at : at + size] == want[at : at + size] == got[at : at + size]
    }
    if not written:
        return
    finite = [wanted for wanted, _ in written.values() if math.isfinite(wanted)]
    scale = math.hypot(*finite) / math.sqrt(len(finite) or 1)

    def difference(wanted: float, found: float) -> float:
        if wanted == found or (math.isnan(wanted) and math.isnan(found)):
            return 0.0
        return abs(wanted - found) / scale if scale and math.isfinite(wanted - found) else math.inf

    differences = {index: difference(*pair) for index, pair in written.items()}
    wrong = [index for index, it in differences.items() if it > TOLERANCES.get(output.format, 0)]
    into.values += len(finite)
    into.worst = max(into.worst, *differences.values())
    if wrong:
        wanted, found = written[wrong[0]]
        into.problems.append(
            f"{len(wrong)} of {len(written)} values of argument {output.argument} differ; "
            f"value {wrong[0]} is {found:.7g} on the emulator and {wanted:.7g} on the double"
        )


def compare_allocation(
    allocation: Allocation, got: bytes, outputs: list[Output], into: Comparison
) -> None:
    # Many tensors share an allocation, so an output is taken to reach as far as the next.
    starts = [output.address - allocation.address for output in outputs]
    ends = [*starts, len(got)]
    if got[: ends[0]] != allocation.after[: ends[0]]:
        into.problems.append("memory that belongs to no output differs")
    for output, start, end in zip(outputs, starts, ends[1:], strict=True):
        before, want = allocation.before[start:end], allocation.after[start:end]
        compare_output(output, before, want, got[start:end], into)


def compare(launch: Launch, emulated: list[bytes]) -> Comparison:
    comparison, outputs = Comparison(), find_outputs(launch)
    for allocation, got in zip(launch.allocations, emulated, strict=True):
        inside = [output for output in outputs if allocation.holds(output.address)]
        compare_allocation(allocation, got, inside, comparison)
    if not comparison.values:
        comparison.problems.append("the launch wrote nothing to compare")
    return comparison

"""All that is known here of tinygrad's emulator, at the commit that the script pins."""

import ctypes
import importlib
import mmap
import os
import re
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from code_object import CodeObject, Instruction, UnsupportedError
from dumped_launch import Launch

ARCHITECTURES = {"gfx1100": "rdna3", "gfx1201": "rdna4"}
# A driver adds the size of shared memory to COMPUTE_PGM_RSRC2, in these units and at this bit.
SHARED_GRANULE, SHARED_SHIFT = 512, 15
# All that a 32-bit address and an instruction's offset can reach.
SHARED_REACH = (1 << 32) + (1 << 20)
MAP_NORESERVE = 0x4000
# The emulator lacks these. It has no caches either, so they would have nothing to do.
CACHE_CONTROLS = {"buffer_gl0_inv", "buffer_gl1_inv", "global_inv", "global_wb", "global_wbinv"}
S_NOP = (0xBF800000).to_bytes(4, "little")
# It reads WMMA's constant addend as a register. It also starts registers at zero, so the last
# eight can stand for a constant 0 in a kernel that leaves them alone.
ZERO_ADDEND = r"v_wmma\S+ (v\S+, ){3}0( |$)"
SPARE_VGPR, VGPR_OPERAND, ADDEND_SHIFT, OPERAND_MASK = 248, 256, 50, 0x1FF
# Where the emulator's source departs from what the instruction means.
KNOWN_FAULTS = {
    r"v_wmma\S+ (v\S+, ){3}[^v]": "it reads a constant addend as a register",
    r"v_wmma_i32": "it takes every input for a signed byte",
}


@dataclass(frozen=True)
class Substitute:
    encoding: bytes
    note: str


def substitute(instruction: Instruction, code: CodeObject) -> Substitute | None:
    """An instruction of the same size and effect, for one that the emulator cannot run."""
    name, start, size = instruction.name, instruction.offset, instruction.size
    if name in CACHE_CONTROLS:
        return Substitute(S_NOP * (size // len(S_NOP)), f"lacks {name}; s_nop stands in")
    if re.match(ZERO_ADDEND, instruction.text) and code.vgprs <= SPARE_VGPR:
        bits = int.from_bytes(code.image[start : start + size], "little")
        bits = bits & ~(OPERAND_MASK << ADDEND_SHIFT) | (VGPR_OPERAND + SPARE_VGPR) << ADDEND_SHIFT
        note = f"gets {name} wrong with a constant addend; zeroed registers stand in"
        return Substitute(bits.to_bytes(size, "little"), note)
    return None


def substitution_notes(code: CodeObject) -> set[str]:
    return {other.note for it in code.instructions if (other := substitute(it, code))}


def suspect_instructions(code: CodeObject) -> set[str]:
    return {
        f"{it.name} ({fault})"
        for it in code.instructions
        for pattern, fault in KNOWN_FAULTS.items()
        if re.match(pattern, it.text) and not substitute(it, code)
    }


def runnable_image(code: CodeObject) -> bytes:
    image = bytearray(code.image)
    for it in code.instructions:
        if other := substitute(it, code):
            image[it.offset : it.offset + it.size] = other.encoding
    return bytes(image)


@cache
def shared_memory() -> mmap.mmap:
    return mmap.mmap(-1, SHARED_REACH, mmap.MAP_PRIVATE | MAP_NORESERVE)


def widen_shared_memory(emu: ModuleType, size: int) -> None:
    """Backs the next buffer of this size with room for any address.

    The emulator touches shared memory for inactive lanes too, wherever their registers point.
    """
    usual = emu.Buffer

    def make_buffer(device: str, words: int, dtype: object, **options: object) -> object:
        if 4 * words != size:
            return usual(device, words, dtype, **options)
        vars(emu)["Buffer"] = usual
        start = ctypes.addressof(ctypes.c_char.from_buffer(shared_memory()))
        return usual(device, words, dtype, options=emu.BufferSpec(external_ptr=start))

    vars(emu)["Buffer"] = make_buffer


def run(launch: Launch, code: CodeObject, image: int, arguments: int) -> None:
    """Runs the code that lies at `image`, on this process's own memory."""
    # It turns each instruction into a C function.
    os.environ["CC"] = os.environ["HIP_DOUBLE_CLANG"]
    emu: Any = importlib.import_module("test.mockgpu.amd.emu")
    # With a clang on PATH it would flush subnormal numbers to zero, which HIP's kernels do not.
    emu._get_ftz_lib = lambda: (None, 0)
    architecture = ARCHITECTURES[launch.target]
    granules = -(-(code.static_shared + launch.dynamic_shared) // SHARED_GRANULE)
    if granules:
        widen_shared_memory(emu, granules * SHARED_GRANULE)

    def is_lacking(offset: int) -> bool:
        try:
            emu._decode_at(image + offset, architecture)
        except (RuntimeError, ValueError):
            return True
        return False

    try:
        emu.run_asm(
            image + code.entry,
            len(code.image) - code.entry,
            *launch.grid,
            *launch.block,
            arguments,
            rsrc2=code.resources | granules << SHARED_SHIFT,
            scratch_size=code.scratch,
            arch=architecture,
        )
    except (RuntimeError, ValueError) as error:
        # It stops at the first, but all are worth knowing.
        lacking = ", ".join(sorted({it.name for it in code.instructions if is_lacking(it.offset)}))
        cause = f"lacks {lacking}" if lacking else f"stopped: {error}"
        raise UnsupportedError(f"the emulator {cause}") from error

"""Compiles a kernel with AMD's hiprtc, and reads what a driver needs from the code object."""

import os
import re
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Bits of the kernel descriptor's code properties.
REGISTERS_FROM_DRIVER = 0x7F
ARGUMENTS_POINTER = 1 << 3
WAVE_32 = 1 << 10


class UnsupportedError(Exception):
    """The launch needs something that the emulator, or this stand-in for a driver, lacks."""


@dataclass(frozen=True)
class Parameter:
    kind: str
    offset: int
    size: int


@dataclass(frozen=True)
class Instruction:
    offset: int  # in the image
    size: int
    text: str

    @property
    def name(self) -> str:
        return self.text.split()[0]


@dataclass(frozen=True)
class CodeObject:
    image: bytes
    entry: int
    parameters: list[Parameter]
    arguments_size: int
    vgprs: int
    static_shared: int
    scratch: int
    resources: int  # the register COMPUTE_PGM_RSRC2
    instructions: list[Instruction]


def run_llvm(tool: str, options: list[str], elf: bytes) -> str:
    program = Path(os.environ["HIP_DOUBLE_CLANG"]).with_name(tool)
    return subprocess.check_output([program, *options, "-"], input=elf).decode()


def load_segments(elf: bytes) -> bytes:
    table, entry_size, count = struct.unpack_from("<32xQ14xHH", elf)
    image = bytearray()
    for at in range(table, table + count * entry_size, entry_size):
        kind, offset, address, stored, size = struct.unpack_from("<I4xQQ8xQQ", elf, at)
        if kind == 1:  # PT_LOAD, which come in order of address
            image = image.ljust(address, b"\0") + elf[offset : offset + stored].ljust(size, b"\0")
    return bytes(image)


def find_metadata(notes: str, name: str) -> str:
    kernels = re.split(r"(?m)^  - ", notes)
    return next(it for it in kernels if re.search(rf"(?m)^    \.name: +{name}$", it))


def read_parameters(metadata: str) -> list[Parameter]:
    entries = (
        dict(re.findall(r"\.(\w+): +(\S+)", entry))
        for entry in re.split(r"(?m)^      - ", metadata)
    )
    return [
        Parameter(it["value_kind"], int(it["offset"]), int(it["size"]))
        for it in entries
        if "value_kind" in it
    ]


def disassemble(elf: bytes) -> list[Instruction]:
    assembly = run_llvm("llvm-objdump", ["-d"], elf)
    lines = re.findall(r"(?m)^\t(.+?) *// (\w+):((?: [0-9A-F]{8})+)", assembly)
    return [Instruction(int(at, 16), 4 * len(words.split()), text) for text, at, words in lines]


def compile_code(source: str, name: str, target: str) -> CodeObject:
    compiler = Path(__file__).with_name("compile_kernel.py")
    elf = subprocess.check_output([sys.executable, compiler, target], input=source.encode())
    listing = run_llvm("llvm-readelf", ["--notes", "--dyn-syms", "--relocations"], elf)
    image, metadata = load_segments(elf), find_metadata(listing, name)
    symbol = next(line for line in listing.splitlines() if re.search(rf"\d {name}\.kd$", line))
    descriptor = int(symbol.split()[1], 16)
    shared, scratch, arguments_size, entry, resources, properties = struct.unpack_from(
        "<III4xq28xIH", image, descriptor
    )
    if "R_AMDGPU" in listing:
        raise UnsupportedError("the code object has relocations, which this script does not apply")
    if properties & REGISTERS_FROM_DRIVER != ARGUMENTS_POINTER:
        raise UnsupportedError("the kernel wants more from the driver than its arguments' address")
    if not properties & WAVE_32:
        raise UnsupportedError("the emulator lacks waves of 64 lanes on RDNA")
    return CodeObject(
        image=image,
        entry=descriptor + entry,
        parameters=read_parameters(metadata),
        arguments_size=arguments_size,
        vgprs=int(re.findall(r"\.vgpr_count: +(\d+)", metadata)[0]),
        static_shared=shared,
        scratch=scratch,
        resources=resources,
        instructions=disassemble(elf),
    )

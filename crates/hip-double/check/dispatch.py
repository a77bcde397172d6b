"""Does a driver's part of a launch: places code, memory and arguments, then starts the emulator."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import ExitStack

import emulator
from code_object import CodeObject, UnsupportedError
from dumped_launch import Launch

GUARD = 1 << 30


def place(content: bytes, mappings: ExitStack) -> int:
    """Copies to fresh pages between guards, so that a stray access cannot reach Python's memory."""
    size = len(content) + 2 * GUARD
    mapping = mappings.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    mapping[GUARD : GUARD + len(content)] = content
    end = GUARD + -(-len(content) // mmap.PAGESIZE) * mmap.PAGESIZE
    for offset, length in ((0, GUARD), (end, size - end)):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(length), 0)
    return start + GUARD


def hidden_arguments(launch: Launch) -> dict[str, int]:
    values = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": launch.dynamic_shared}
    for axis, blocks, threads in zip("xyz", launch.grid, launch.block, strict=True):
        values[f"hidden_block_count_{axis}"] = blocks
        values[f"hidden_group_size_{axis}"] = threads
        values[f"hidden_remainder_{axis}"] = values[f"hidden_global_offset_{axis}"] = 0
    return values


def pack_arguments(launch: Launch, code: CodeObject, relocate: Callable[[int], int]) -> bytes:
    packed = bytearray(code.arguments_size)
    given, hidden = iter(launch.arguments), hidden_arguments(launch)
    for parameter in code.parameters:
        if parameter.kind == "by_value":
            value = int.from_bytes(next(given), "little")
        elif parameter.kind == "global_buffer":
            value = relocate(int.from_bytes(next(given), "little"))
        elif parameter.kind in hidden:
            value = hidden[parameter.kind]
        else:
            raise UnsupportedError(f"this script cannot give an argument of kind {parameter.kind}")
        end = parameter.offset + parameter.size
        packed[parameter.offset : end] = value.to_bytes(parameter.size, "little")
    return bytes(packed)


def dispatch(launch: Launch, code: CodeObject) -> list[bytes]:
    """Gives what each of the launch's allocations holds afterwards."""
    with ExitStack() as mappings:
        placed = [(it, place(it.before, mappings)) for it in launch.allocations]

        def relocate(address: int) -> int:
            # Null stays null, and so does a pointer to memory that nothing has used.
            return next((at + address - it.address for it, at in placed if it.holds(address)), 0)

        arguments = place(pack_arguments(launch, code, relocate), mappings)
        emulator.run(launch, code, place(emulator.runnable_image(code), mappings), arguments)
        return [ctypes.string_at(at, len(it.before)) for it, at in placed]

"""Compiles standard input for a target, as CubeCL would, and prints the code object.

This is a program of its own because hiprtc answers some sources by ending its process.
"""

import ctypes
import os
import sys


def main() -> None:
    # The double's hiprtc calls the real one, and caches what it gives.
    hiprtc = ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libhiprtc.so")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), None, 0, None, None)
    options = (ctypes.c_char_p * 3)(
        b"--std=c++17", b"-O3", f"--offload-arch={sys.argv[1]}".encode()
    )
    failed = hiprtc.hiprtcCompileProgram(program, len(options), options)

    getter = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
    hiprtc[f"{getter}Size"](program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    hiprtc[getter](program, output)
    if failed:
        sys.exit(output.value.decode(errors="replace"))
    # The double puts the source, and a NUL, before the code object.
    sys.stdout.buffer.write(output.raw.partition(b"\0")[2])


if __name__ == "__main__":
    main()

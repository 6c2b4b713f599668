"""Runs each line of stdin, which is the repr of some code, and prints its value."""

import ast
import ctypes
import signal
import sys


def allocate(mib):
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    return (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20))
    )


# A shell's background jobs start with it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
names = {"allocate": allocate}
exec("import ctypes, multiprocessing, os, signal, subprocess, sys, threading, gpulease", names)
for number, line in enumerate(sys.stdin, 1):
    code = ast.literal_eval(line)
    try:
        is_expression = isinstance(ast.parse(code).body[0], ast.Expr)
        result = eval(code, names) if is_expression else exec(code, names)
    except (Exception, KeyboardInterrupt) as error:
        result = f"{type(error).__name__}: {error}"
    sys.stdout.write(f"<result {number}>{result!r}<end {number}>\n")
    sys.stdout.flush()

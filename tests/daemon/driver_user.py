"""A program that uses libgcd beside its own calls to the driver, real or fake.

Its arguments are libgcd's path, a GPU's ordinal, and the function here to run.
"""

import ctypes
import sys
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

GLOBAL_MODE, NON_BLOCKING, F32, SIZE = 0, 1, 9, 64

gcd, cuda, ordinal = ctypes.CDLL(sys.argv[1]), ctypes.CDLL("libcuda.so.1"), int(sys.argv[2])
gcd.gcd_last_error.restype = ctypes.c_char_p
is_fake = hasattr(cuda, "fake_modules")


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int), ("rank", c_int), ("rest", c_int64 * 25))


def call(function, *args):
    status = function(*args)
    assert status == 0, f"{function.__name__} gives {status}: {gcd.gcd_last_error().decode()}"


def make(function, *before, after=()):
    made = c_void_p()
    call(function, *before, byref(made), *after)
    return made


def count(what):
    return c_int.in_dll(cuda, f"fake_{what}").value


def new_program():
    """It adds 1 to its input, in place, by way of a temporary."""
    text = b"""%x = input f32[64]
        %flipped = aten.flip(%x, [0])
        %next = aten.add.Scalar(%flipped, 1)
        aten.copy_(%x, %next)
        output"""
    graph = make(gcd.gcd_graph_parse, text, c_size_t(len(text)))
    return make(gcd.gcd_compile, device, graph)


def run(program, times=1, offset=0):
    x = Tensor(memory.value + offset, F32, 1, (SIZE, *[0] * 11, 1))
    for _ in range(times):
        call(gcd.gcd_run, program, byref(x), c_size_t(1), None, c_size_t(0), stream)


def expect(total):
    values = (c_float * SIZE)()
    call(gcd.gcd_device_read, device, values, memory, c_size_t(4 * SIZE))
    assert is_fake or set(values) == {total}, list(values)


@contextmanager
def capture():
    """As PyTorch does, it keeps only the graph's executable form."""
    ready = c_void_p()
    call(cuda.cuStreamBeginCapture_v2, stream, GLOBAL_MODE)
    yield ready
    graph = make(cuda.cuStreamEndCapture, stream)
    call(cuda.cuGraphInstantiateWithFlags, byref(ready), graph, c_size_t(0))
    call(cuda.cuGraphDestroy, graph)


def free_during_a_capture():
    kept, dropped = new_program(), new_program()
    run(dropped, times=4)
    with capture() as graph:
        run(kept)
        gcd.gcd_program_free(dropped)
    call(cuda.cuGraphLaunch, graph, stream)
    expect(5)


def compile_during_a_capture():
    with capture() as graph:
        run(new_program())
    call(cuda.cuGraphLaunch, graph, stream)
    expect(1)


def free_before_a_replay():
    program = new_program()
    with capture() as graph:
        run(program)
    gcd.gcd_program_free(program)
    gcd.gcd_program_free(new_program())
    for _ in range(3):
        call(cuda.cuGraphLaunch, graph, stream)
    expect(3)


def leak_nothing():
    program = new_program()
    run(program, times=4)
    with capture() as graph:
        run(program)
    gcd.gcd_program_free(program)
    held = count("modules")
    gcd.gcd_program_free(new_program())
    assert count("modules") == held > 0
    call(cuda.cuGraphExecDestroy, graph)
    gcd.gcd_program_free(new_program())
    assert (count("modules"), count("allocations")) == (0, 1)


def work_from_another_gpus_context():
    cuda.fake_set_device(1 - ordinal)
    program = new_program()
    run(program, times=4)
    run(program, offset=4)
    gcd.gcd_program_free(program)
    gcd.gcd_device_close(device)
    assert count("launches") >= 5 and count("modules") == 0
    assert cuda.fake_current_gpu() == 1 - ordinal


def replays_of_many_launches():
    layers = [f"%s{i} = aten.cumsum(%{i}, 0)\n%{i + 1} = aten.flip(%s{i}, [0])" for i in range(6)]
    text = "\n".join(["%0 = input f32[64]", *layers, "aten.copy_(%0, %6)", "output"]).encode()
    program = make(gcd.gcd_compile, device, make(gcd.gcd_graph_parse, text, c_size_t(len(text))))
    run(program, times=40)
    assert count("events") == 0
    print(count("replays"))


device = make(gcd.gcd_device_open, ordinal)
memory = make(gcd.gcd_device_alloc, device, c_size_t(8 * SIZE))
call(gcd.gcd_device_write, device, memory, bytes(8 * SIZE), c_size_t(8 * SIZE))
call(cuda.cuCtxPushCurrent_v2, make(cuda.cuDevicePrimaryCtxRetain, after=[ordinal]))
stream = make(cuda.cuStreamCreate, after=[NON_BLOCKING])
globals()[sys.argv[3]]()

"""The daemon's own figures. They need no GPU, though only with one are the graphs a GPU's."""

import os
import re
import socket
import statistics
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from support import programs, suite
from torch_gcd import _daemon, _install, _native

EXCHANGES, CLIENTS, COMPILES, LAYERS, TURNS = 5000, 256, 2000, 100, 7


class Recorded(BaseException):
    """Passes through Dynamo with a graph's text."""


def graph_of(workload):
    """Must be called in a process of its own."""

    def stop(source, *_, **__):
        raise Recorded(source)

    _daemon.request = stop
    device, trains = "cuda" if torch.cuda.is_available() else "cpu", workload in suite.TRAINING
    os.environ["GCD_TARGET"] = "emu"
    model, inputs = (suite.build_trainer if trains else suite.build)(workload, device)
    try:
        with torch.set_grad_enabled(trains), torch.autocast(device, torch.bfloat16, enabled=trains):
            torch.compile(model, backend="gcd")(*inputs if trains else [inputs])
    except Recorded as graph:
        return str(graph)


def compile_text(text):
    return _native.compile(None, text, "sm_90", _install.nvrtc_dir())[1]


class Daemon:
    """A fresh one, which this process's requests go to."""

    def __init__(self, site):
        self.site = site
        os.environ.update(site.settings)
        compile_text(programs.chain("relu"))
        with connect(site.socket) as peer:
            self.pid = struct.unpack(
                "3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )[0]

    def cpu_seconds_for(self, text):
        clock = ~self.pid << 3 | 2  # what clock_getcpuclockid() gives
        before = time.clock_gettime(clock)
        compile_text(text)
        return time.clock_gettime(clock) - before

    def megabytes(self, field):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6

    def idle_megabytes(self):
        time.sleep(3)  # it gives memory back once it is idle
        return self.megabytes("VmRSS")


@contextmanager
def fresh_daemon(directory, name):
    (folder := Path(directory, name)).mkdir()
    site = programs.Site(folder, programs.installed_dir() / "bin")
    try:
        yield Daemon(site)
    finally:
        site.close()


def connect(path):
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(str(path))
    return peer


def receive(peer, into):
    """A whole frame, or nothing at the end."""
    if not peer.recv_into(into, 4, socket.MSG_WAITALL):
        return b""
    length = struct.unpack_from("<I", into)[0]
    peer.recv_into(into[4:], length, socket.MSG_WAITALL)
    return into[: 4 + length]


def new_buffer():
    return memoryview(bytearray(16 << 20))


def overhear(site, text):
    """The frames that libgcd sends to have the graph compiled."""
    frames, path = [], site.directory / "relay.sock"

    def relay():
        with listener.accept()[0] as client, connect(site.socket) as daemon:
            while frame := bytes(receive(client, new_buffer())):
                frames.append(frame)
                daemon.sendall(frame)
                client.sendall(receive(daemon, new_buffer()))

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=relay, daemon=True).start()
        os.environ["GCD_SOCKET"] = str(path)
        compile_text(text)
    os.environ.update(site.settings)
    return frames


def time_exchanges(peer, request):
    """Sorted microseconds, and the reply."""
    buffer, times = new_buffer(), []
    for _ in range(EXCHANGES):
        started = time.perf_counter()
        peer.sendall(request)
        reply = receive(peer, buffer)
        times.append((time.perf_counter() - started) * 1e6)
    return sorted(times), bytes(reply)


@contextmanager
def in_background(work):
    """In a process, so that it takes no time from this one's threads."""
    if not (child := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


def compile_many(numbers):
    """Each has a kernel of its own, but for every tenth, which fails."""

    def compile_one(number):
        operand = f"{number}.5" if number % 10 else "[]"
        with suppress(*() if number % 10 else [_native.Error]):
            compile_text(f"%x = input f32[64]\n%y = aten.add.Scalar(%x, {operand})\noutput %y")

    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        list(pool.map(compile_one, numbers))


def measure_hits(daemon, text):
    hello, request = overhear(daemon.site, text)
    with connect(daemon.site.socket) as peer:
        peer.sendall(hello)
        receive(peer, new_buffer())
        idle, reply = time_exchanges(peer, request)
        with in_background(lambda: compile_many(range(COMPILES, 100 * COMPILES))):
            time.sleep(1)
            busy, _ = time_exchanges(peer, request)

    def echo():
        buffer = new_buffer()
        while receive(far, buffer):
            far.sendall(reply)

    near, far = socket.socketpair()
    with near, far, in_background(echo):
        bare, _ = time_exchanges(near, request)
    return {
        "exchanged_bytes": len(request) + len(reply),
        "bare_us": statistics.median(bare),
        "hit_us": statistics.median(idle),
        "idle_p99_us": idle[EXCHANGES * 99 // 100],
        "busy_p99_us": busy[EXCHANGES * 99 // 100],
    }


def under_another_key(text, number=1):
    """A symbol that nothing uses changes no kernel."""
    return f"symbol unused from {number} to {number}\n{text}"


def measure_stages(daemon, texts):
    """A graph whose kernels are all cached costs what gcd's own stages do, and a little more."""
    whole = sum(map(daemon.cpu_seconds_for, texts))
    own = sum(daemon.cpu_seconds_for(under_another_key(text)) for text in texts)
    return {"own_seconds": own, "nvrtc_seconds": whole - own}


def network(layers):
    lines = ["%x0 = input bf16[4096, 512] requires_grad"]
    lines += [f"%w{i} = input bf16[512, 512] requires_grad" for i in range(layers)]
    for i in range(layers):
        lines += [
            f"%n{i} = aten.layer_norm(%x{i}, [512])",
            f"%p{i} = aten.linear(%n{i}, %w{i})",
            f"%a{i} = aten.gelu(%p{i})",
            f"%x{i + 1} = aten.add.Tensor(%x{i}, %a{i})",
        ]
    return "\n".join([*lines, f"output %x{layers}"])


def peak_megabytes_for(daemon, text):
    compile_text(text)
    idle = daemon.idle_megabytes()
    Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")  # forgets the peak
    compile_text(under_another_key(text))
    return daemon.megabytes("VmHWM") - idle


def measure_growth(daemon):
    """The two sizes are timed in turns, since a machine's speed drifts."""
    texts, ratios = [network(LAYERS), network(10 * LAYERS)], []
    lower_peak, higher_peak = (peak_megabytes_for(daemon, text) for text in texts)
    for turn in range(2, 2 + TURNS):
        small, large = (daemon.cpu_seconds_for(under_another_key(text, turn)) for text in texts)
        ratios.append(large / small)
    return {"time_growth": statistics.median(ratios), "memory_growth": higher_peak / lower_peak}


def measure_endurance(daemon, text):
    together = threading.Barrier(CLIENTS)

    def client():
        together.wait()
        compile_text(text)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
    compile_many(range(COMPILES // 10))
    early = daemon.idle_megabytes()
    compile_many(range(COMPILES // 10, COMPILES))
    return {
        "client_errors": sum(client.exception() is not None for client in clients),
        "early_megabytes": early,
        "late_megabytes": daemon.idle_megabytes(),
    }


def measure_daemon(graphs, directory):
    with fresh_daemon(directory, "suite") as daemon:
        figures = measure_stages(daemon, graphs.values()) | measure_growth(daemon)
        figures |= measure_hits(daemon, graphs["bert-train"])
    with fresh_daemon(directory, "endurance") as daemon:
        return figures | measure_endurance(daemon, graphs["bert-train"])

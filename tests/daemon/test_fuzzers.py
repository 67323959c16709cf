"""Runs tests/fuzz from real inputs. GCD_TEST_FUZZ_SECONDS makes each a soak, the compiler's too."""

import os
import re
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from support import programs, wire

BUILD, SECONDS = os.environ.get("GCD_TEST_FUZZERS"), os.environ.get("GCD_TEST_FUZZ_SECONDS")
pytestmark = pytest.mark.skipif(not BUILD, reason="this run has not built the fuzzers")

TRAINING = """symbol n from 2 to 99
%x = input bf16[n, 8]
%w = input bf16[8, 8]{1, 8} requires_grad
%s = input i64[] seed
%y = aten.mm(%x, %w)
%v = aten.slice.Tensor(%y, 1, 4)
%z = recompute 1 aten.dropout(%v, 0.5, true)
%l = aten.sum.dim_IntList(%z, [0, -1])
output %l, min(n * 2, 7) // 3
"""


def frame_for(site, text):
    """What gcd-run sends for a graph."""
    path = site.directory / "listener"
    path.unlink(missing_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        client = site.start(*site.compiling(text), env={"GCD_SOCKET": path})
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            for reply in (wire.message((2, b"")), wire.message((1, b""))):
                frame = (header := stream.read(4)) + stream.read(struct.unpack("<I", header)[0])
                connection.sendall(struct.pack("<I", len(reply)) + reply)
    client.communicate()
    return frame


def seeds(host, reader):
    texts = [programs.SAMPLE.read_text(), TRAINING]
    if reader in ("text", "compiler"):
        return [text.encode() for text in texts]
    if reader == "bundle":
        host.compile(programs.chain("exp"), programs.chain())
        return [host.start("gcd-ctl", "export", "-").communicate()[0]]
    frames = [frame_for(host, text) for text in texts]
    if reader == "frame":
        return [*frames, bytes(4) + wire.hello(job="job")]
    if reader == "graph":
        return [wire.fields(wire.fields(frame[4:])[2])[1] for frame in frames]
    with wire.Client(host) as client:
        return [wire.compiled(client.ask(frame[4:]))[1][1] for frame in frames]


@pytest.mark.parametrize(
    "reader", ["frame", "graph", "text", "artifact", "bundle"] + ["compiler"] * bool(SECONDS)
)
def test_fuzz(host, reader):
    corpus = host.directory / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds(host, reader)):
        (corpus / str(number)).write_bytes(seed)
    program = Path(BUILD, "tests/fuzz", "fuzz-compiler" if reader == "compiler" else "fuzz-readers")
    length = f"-max_total_time={SECONDS}" if SECONDS else "-runs=5000"
    ran = subprocess.run(
        [program, length, "-seed=1", "-timeout=100", "-print_funcs=0", corpus],
        env=host.environment(FUZZ_READER=reader),
        cwd=host.directory,
        capture_output=True,
        errors="replace",
    )
    assert ran.returncode == 0, ran.stderr[-6000:]
    print(re.search(r"#\d+\s+DONE.*", ran.stderr)[0])
    assert len(list(corpus.iterdir())) > 10, "it found no new paths"

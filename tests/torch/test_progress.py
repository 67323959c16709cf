"""What a slow compile writes to standard error."""

import fcntl
import os
import pty
import re
import struct
import sys
import termios
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
import torch
from support import programs
from support.checks import DEVICE, rand
from torch_gcd import _progress


@contextmanager
def stderr_to(descriptor):
    with ExitStack() as exits:
        saved = os.dup(2)
        exits.callback(os.close, saved)
        exits.callback(os.dup2, saved, 2)
        os.dup2(descriptor, 2)
        patch = exits.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(sys, "stderr", exits.enter_context(open(2, "w", closefd=False)))
        yield


class Terminal:
    def __init__(self):
        self.screen, self.device = pty.openpty()
        os.set_blocking(self.screen, False)
        self.seen = ""

    def read(self):
        with suppress(BlockingIOError):
            while True:
                self.seen += os.read(self.screen, 4096).decode()
        return self.seen

    def wait_for(self, pattern):
        programs.wait_until(lambda: re.search(pattern, self.read()), f"{pattern} is shown")


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    terminal = Terminal()
    yield terminal
    os.close(terminal.screen)
    os.close(terminal.device)


def slow(x):
    return x.cos() + 1


def compile_slow(*passes):
    x, options = rand(4), {"pre_grad_passes": passes}
    torch.testing.assert_close(torch.compile(slow, backend="gcd", options=options)(x), slow(x))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the emulator's compiler can be held up")
def test_a_terminal_shows_each_phase_and_is_left_clean(terminal, own_daemon, monkeypatch):
    gate = programs.gated_compiler(own_daemon)
    monkeypatch.setenv("PATH", own_daemon.settings["PATH"])

    def open_gate():
        try:
            terminal.wait_for(r"gcd: \d+ s, compiling slow")
        finally:
            gate.touch()

    opener = threading.Thread(target=open_gate)

    def wait_while_tracing(graph):
        terminal.wait_for(r"gcd: \d+ s, tracing slow \(test_progress.py:\d+\)")
        opener.start()

    with stderr_to(terminal.device):
        compile_slow(wait_while_tracing)
    opener.join()
    terminal.wait_for(r"\r\x1b\[K$")
    assert "compiling slow" in terminal.seen and "\n" not in terminal.seen


def test_a_failed_compile_erases_a_line_that_fits(terminal):
    def failing(graph):
        terminal.wait_for("gcd: ")
        raise KeyError("a pass has failed")

    fcntl.ioctl(terminal.device, termios.TIOCSWINSZ, struct.pack("4H", 24, 20, 0, 0))
    with stderr_to(terminal.device), pytest.raises(Exception, match="a pass has failed"):
        compile_slow(failing)
    terminal.wait_for(r"\r\x1b\[K$")
    assert max(map(len, re.findall(r"gcd: [^\r]*", terminal.seen))) == 19


def test_a_quick_compile_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 3600)
    with stderr_to(terminal.device):
        compile_slow()
    assert "gcd" not in terminal.read()


def test_a_log_gets_nothing(terminal, tmp_path):
    with open(tmp_path / "log", "w") as log, stderr_to(log.fileno()):
        threads = set(threading.enumerate())
        compile_slow(lambda graph: threads.symmetric_difference_update(threading.enumerate()))
    assert not threads and "gcd" not in (tmp_path / "log").read_text()

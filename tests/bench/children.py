"""Measurements in forked processes, so that PyTorch is imported once. Several may compile at once;
each is then timed while the others wait."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

FORK = multiprocessing.get_context("fork")


def _with_settings(settings, function, *args):
    os.environ.update(settings)
    return function(*args)


def in_child(settings, function, *args):
    with ProcessPoolExecutor(1, FORK) as child:
        return child.submit(_with_settings, settings, function, *args).result()


def _serve(pipe, parents_end, settings, build):
    parents_end.close()  # or it would wait for ever if the parent were killed
    os.environ.update(settings)
    subject = None
    while method := pipe.recv():
        try:
            subject = subject or build()
            pipe.send({} if method == "build" else getattr(subject, method)())
        except Exception as error:
            traceback.print_exc()
            pipe.send({"failure": f"{method}: {type(error).__name__}: {error}"[:300]})


class Child:
    """Holds what `build` makes, and calls its methods, each of which adds to `result`. The call
    "build" only makes it. After a failure nothing more is called."""

    def __init__(self, settings, build):
        sys.stdout.flush()
        self.result, (self.pipe, theirs) = {}, FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(theirs, self.pipe, settings, build))
        self.process.start()
        theirs.close()

    def begin(self, method):
        self.method, self.began = method, time.monotonic()
        if "failure" not in self.result:
            self.pipe.send(method)

    def finish(self, limit):
        if "failure" in self.result:
            return
        try:
            if self.pipe.poll(max(self.began + limit - time.monotonic(), 0)):
                self.result |= self.pipe.recv()
            else:
                self.result["failure"] = f"{self.method}: not done in {limit:g} s"
        except (EOFError, ConnectionError):
            self.result["failure"] = f"{self.method}: the process died"
        if "failure" in self.result:
            self.close()

    def call(self, method, limit):
        self.begin(method)
        self.finish(limit)

    def close(self):
        """It has nothing to save, and Inductor's workers, which are slow to stop, follow it."""
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGKILL)
        self.process.join()


def call_together(children, method, limit):
    for child in children:
        child.begin(method)
    for child in children:
        child.finish(limit)

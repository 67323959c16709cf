"""Just enough protobuf to say things to the daemon that libgcd never would."""

import socket
import socketserver
import struct
import threading
from contextlib import suppress


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def message(*fields):
    """Each field is (number, value): an integer, a string or another message."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(data)) + data
    return encoded


def _read_varint(data, at):
    number = shift = 0
    while data[at] > 127:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


def items(data):
    """Each field's number and value: an integer, or bytes. A double is its eight bytes."""
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        value, at = (8, at) if tag & 7 == 1 else _read_varint(data, at)
        if tag & 7:
            value, at = data[at : at + value], at + value
        yield tag >> 3, value


def fields(data):
    """The last value of each field."""
    return dict(items(data))


def hello(protocol=1, job=""):
    return message((1, message((1, protocol), (2, "9.9.9"), (3, job))))


def relu_graph(operand=0, dtype=9, more=b"", size=8, ops=("relu",)):
    vector = message((1, message((1, dtype), (2, varint(size << 1)))))
    calls = [
        (4, message((1, f"aten.{op}"), (2, message((2, message((1, value))))), (3, 1)))
        for value, op in enumerate(ops, operand)
    ]
    return message((3, vector), *calls, (5, message((1, len(ops))))) + more


def compile_request(graph, target="emu"):
    return message((2, message((1, graph), (2, message((1, target))))))


def gpu_request(size, *ops):
    return compile_request(relu_graph(size=size, ops=ops or ["relu"]), "sm_90")


def compiled(reply):
    """Whether it was a hit, and what a client would run: the key, the plan and the last kernel."""
    assert not is_failure(reply), reply
    parts = fields(fields(reply)[3])
    return parts.get(2) == 1, (parts[1], parts[3], parts[4])


class Client:
    def __init__(self, site, greet=True, start=True):
        if start:
            site.stats()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(site.socket))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(120)
        self.stream = self.socket.makefile("rb")
        if greet:
            self.ask(hello())

    def daemon_pid(self):
        return struct.unpack(
            "3i", self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()

    def send(self, request):
        with suppress(BrokenPipeError, ConnectionResetError):
            self.socket.sendall(struct.pack("<I", len(request)) + request)

    def receive(self):
        """The reply's bytes, or None if the daemon has hung up."""
        try:
            header = self.stream.read(4)
        except ConnectionResetError:
            return None
        return self.stream.read(struct.unpack("<I", header)[0]) if header else None

    def ask(self, request):
        self.send(request)
        return self.receive()


class Mock(socketserver.ThreadingUnixStreamServer):
    """Listens in a daemon's place, and gives each request to `answer` for its reply."""

    daemon_threads = True

    def __init__(self, path, answer):
        super().__init__(str(path), None)
        self.path, self.answer = path, answer
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, connection, _):
        with connection.makefile("rb") as stream, suppress(ConnectionError):
            while header := stream.read(4):
                reply = self.answer(stream.read(struct.unpack("<I", header)[0]))
                connection.sendall(struct.pack("<I", len(reply)) + reply)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.path.unlink()


def is_failure(reply):
    return reply[0] >> 3 == 1


def ballot(choice, seconds=(), card="a card", subject="a product"):
    names = [(5, f"way {i}") for i in range(len(seconds))]
    times = [(6, struct.pack(f"<{len(seconds)}d", *seconds))] if seconds else []
    given = (1, choice), (2, "sm_90"), (3, card), (4, subject), *names, *times
    return message((21, message(*given)))


def vote(site, *args, **kwargs):
    """The winner that the daemon then has, or None."""
    with Client(site) as client:
        verdict = fields(fields(client.ask(ballot(*args, **kwargs)))[10])
    return verdict.get(1, 0) if 2 in verdict else None

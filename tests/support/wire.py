"""Just enough protobuf to say things to the daemon that libgcd never would."""

import socket
import struct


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


def hello(protocol=1):
    return message((1, message((1, protocol), (2, "9.9.9"))))


def relu_graph(operand=0, dtype=9, more=b""):
    vector = message((1, message((1, dtype), (2, varint(8 << 1)))))
    call = message((1, "aten.relu"), (2, message((2, message((1, operand))))), (3, 1))
    return message((3, vector), (4, call), (5, message((1, 1)))) + more


def compile_request(graph, target="emu"):
    return message((2, message((1, graph), (2, message((1, target))))))


class Client:
    def __init__(self, site, greet=True):
        site.stats()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(120)
        self.socket.connect(str(site.socket))
        self.stream = self.socket.makefile("rb")
        if greet:
            self.ask(hello())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()

    def send(self, request):
        self.socket.sendall(struct.pack("<I", len(request)) + request)

    def receive(self):
        """The reply's bytes, or None if the daemon has hung up."""
        header = self.stream.read(4)
        return self.stream.read(struct.unpack("<I", header)[0]) if header else None

    def ask(self, request):
        self.send(request)
        return self.receive()


def is_failure(reply):
    return reply[0] >> 3 == 1

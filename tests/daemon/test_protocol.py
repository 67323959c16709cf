"""Bad frames and graphs get an error that names the cause, and harm nobody else."""

import random
import struct

import pytest
from released.surface import abilities
from support import wire
from support.programs import chain
from support.wire import Client, compile_request, message, relu_graph

GOOD = compile_request(relu_graph())
BAD = {
    "3 bytes are not a valid Request": b"\xff\xff\xff",
    "does not know this request": message((99, 1)),
    "lacks its graph": message((2, b"")),
    "node 0: value %5 is not defined before its use": compile_request(relu_graph(operand=5)),
    "input 0: unknown dtype 77": compile_request(relu_graph(dtype=77)),
    "field 60 of Graph is unknown": compile_request(relu_graph(more=message((60, 1)))),
    "unknown target 'sm_1'; the targets are: sm_80": compile_request(relu_graph(), "sm_1"),
    "the target's name is not a word": compile_request(relu_graph(), "\x1b[2J"),
    "size expression 0: it refers to itself": compile_request(
        relu_graph(more=message((2, message((1, 2), (2, 1)))))
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_request(shared, cause):
    with Client(shared) as client:
        reply = client.ask(BAD[cause])
        assert wire.is_failure(reply) and cause.encode() in reply
        assert b"pointwise_relu" in client.ask(GOOD)


def test_protocol_mismatch_names_both_sides(shared):
    with Client(shared, greet=False) as client:
        reply = client.ask(wire.hello(protocol=7))
        assert b"client (gcd 9.9.9) speaks protocol 7" in reply and b"speaks 1" in reply
        assert client.receive() is None


def test_handshake_comes_first(shared):
    with Client(shared, greet=False) as client:
        assert b"the first request must be a hello" in client.ask(GOOD)


def test_oversized_frame(shared):
    with Client(shared) as client:
        client.socket.sendall(struct.pack("<I", 2**32 - 1))
        assert b"a frame of 4294967295 bytes passes the limit" in client.receive()


def test_a_stalled_client_holds_up_nobody(shared):
    frame = struct.pack("<I", len(GOOD)) + GOOD
    with Client(shared) as slow, Client(shared) as other:
        for byte in frame[:-1]:
            slow.socket.sendall(bytes([byte]))
        assert b"pointwise_relu" in other.ask(GOOD)
        slow.socket.sendall(frame[-1:] + frame)
        assert all(b"pointwise_relu" in slow.receive() for _ in range(2))


def test_damaged_requests_never_end_the_daemon(shared):
    rng, pid = random.Random(0), shared.stats()["pid"]
    request = compile_request(relu_graph(), "sm_90")
    with Client(shared) as client:
        for _ in range(400):
            damaged = bytearray(request)
            damaged[rng.randrange(1, len(damaged))] = rng.choice([0, 1, 2, 8, 16, 127, 128, 255])
            assert client.ask(bytes(damaged))
    assert shared.stats()["pid"] == pid


def test_abilities_are_the_daemons_own_and_part_of_the_key(host):
    def ask(abilities):
        options = message((1, "sm_90"), (7, abilities))
        return client.ask(message((2, message((1, relu_graph()), (2, options)))))

    with Client(host, greet=False) as client:
        own = wire.fields(wire.fields(client.ask(wire.hello()))[2]).get(7, 0)
        assert own == 2 ** len(abilities()) - 1
        choices = {0, own, *(1 << bit for bit in range(own.bit_length()))}
        assert len({wire.compiled(ask(choice))[1][0] for choice in choices}) == len(choices)
        assert b"an ability that this gcd lacks" in ask(own + 1)


def test_client_claims_no_ability_that_it_lacks(host):
    """The mock is a later daemon, which has them all."""

    def answer(request):
        if 1 in wire.fields(request):
            return message((2, message((1, 1), (7, 2**64 - 1))))
        claimed.append(wire.fields(wire.fields(wire.fields(request)[3])[2]).get(7, 0))
        return message((4, "a dump"))

    claimed = []
    with wire.Mock(host.socket, answer):
        assert host.emulate(chain("exp"), "--dump") == "a dump"
    assert claimed == [2 ** len(abilities()) - 1]

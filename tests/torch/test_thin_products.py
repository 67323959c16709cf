"""Products of up to 16 rows. Small integers make every sum exact, so one wrong element shows."""

import json
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support import decoding, oracle
from support.checks import DEVICE, check, leaf, rand, sweep
from support.gradients import check_gradients
from support.plans import applications, largest_buffer, launched
from torch_gcd import _install, _native
from torch_gcd._watcher import Watcher

BF16 = torch.bfloat16


def integers(*shape, dtype=BF16, most=2):
    return torch.randint(-most, most + 1, shape, device=DEVICE).to(dtype)


def assert_exact(function, *args):
    got = torch.compile(function, backend="gcd", fullgraph=True)(*args)
    exact = function(*(x.double() if x.is_floating_point() else x for x in args))
    assert torch.equal(got, exact.to(got.dtype))


SHAPES = [(1, 8, 2), (2, 72, 17), (3, 520, 40), (8, 1024, 16), (9, 2056, 31), (16, 4104, 34)]


@pytest.mark.parametrize(
    ("rows", "length", "columns", "dtype"),
    list(sweep([(*s, d) for s in SHAPES for d in (BF16, torch.float16)], 2, lambda *c: c[:-1])),
)
def test_every_element(rows, length, columns, dtype, graphs):
    shapes = (rows, length), (columns, length), (columns,)
    assert_exact(F.linear, *(integers(*shape, dtype=dtype) for shape in shapes))
    assert (graphs[-1][1]["kernels"], graphs[-1][1]["products"]) == (1, 0)


@pytest.mark.parametrize(
    ("x", "w"), [((17, 64), (32, 64)), ((4, 60), (32, 60)), ((2, 4, 64), (2, 32, 64))]
)
def test_others_stay_with_the_library(x, w, graphs):
    assert_exact(lambda x, w: x @ w.mT, integers(*x), integers(*w))
    assert graphs[-1][1]["products"] == 1


@pytest.mark.parametrize(("rows", "products"), [(1, 0), (4, 0), (5, 1)])
def test_float32(rows, products, graphs):
    shapes = (rows, 1096), (21, 1096), (21,)
    assert_exact(F.linear, *(integers(*shape, dtype=torch.float32, most=99) for shape in shapes))
    assert graphs[-1][1]["products"] == products


def test_operands_that_are_views():
    assert_exact(
        lambda x, w: F.linear(x[:, 1, 3:67], w[1, ::2, 1:65]),
        integers(3, 2, 70),
        integers(2, 24, 80),
    )
    assert_exact(
        lambda x, w: F.linear(x.t(), w), integers(64, 3), integers(25 * 64)[1:-63].view(24, 64)
    )


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def by_group(weights, scales):
    return (weights.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def from_words(packed, dtype):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    return (packed[..., None] >> shifts & 15).flatten(1).to(dtype)


# The packed dtype, weights to an element, and how to unpack them.
PACKINGS = {
    "int8": (torch.int8, 1, lambda w, s: w.to(s.dtype) * s[:, :1]),
    "int8 by group": (torch.int8, 1, lambda w, s: by_group(w.to(s.dtype), s)),
    "uint8": (torch.uint8, 1, lambda w, s: w.to(s.dtype) - 128),
    "int4": (torch.uint8, 2, lambda w, s: by_group(nibbles(w).to(s.dtype) - 8, s)),
    "signed int4": (
        torch.int8,
        2,
        lambda w, s: torch.stack([w << 4 >> 4, w >> 4], -1).flatten(1).to(s.dtype),
    ),
    "int4 in halves": (
        torch.uint8,
        2,
        lambda w, s: by_group(torch.cat([w & 15, w >> 4], 1).to(s.dtype), s),
    ),
    "int4 in words": (torch.int32, 8, lambda w, s: by_group(from_words(w, s.dtype), s)),
    "a table": (torch.uint8, 2, lambda w, s: s.flatten()[nibbles(w).long()]),
}


@pytest.mark.parametrize(
    ("packing", "rows", "real"),
    list(
        sweep(product(PACKINGS, [3, 16], [BF16, torch.float16, torch.float32]), 8, lambda p, *_: p)
    ),
)
def test_packed_weights_are_never_stored_unpacked(packing, rows, real, graphs, daemon):
    dtype, per_element, unpack = PACKINGS[packing]
    limits = torch.iinfo(dtype)
    packed = torch.randint(
        limits.min, limits.max, (24, 512 // per_element), dtype=dtype, device=DEVICE
    )
    scales = 2 ** integers(24, 4, dtype=real, most=1)
    assert_exact(
        lambda x, w, s: F.linear(x, unpack(w, s)), integers(rows, 512, dtype=real), packed, scales
    )
    assert graphs[-1][1]["kernels"] == 1 and largest_buffer(graphs, daemon) == rows * 24


def test_the_weights_of_a_chosen_expert():
    def function(x, experts, chosen):
        return F.linear(x, experts[chosen][0])

    assert_exact(function, integers(1, 128), integers(4, 16, 128), torch.tensor([2], device=DEVICE))


def halves_of_one(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def in_place(x, w):
    return x.add_(F.linear(x, w[:64]))


def into_the_weights(x, w):
    w[:2] = F.linear(x, w[:64])


PATTERNS = {
    "halves of one product": (halves_of_one, 1),
    "twins": (lambda x, w: F.gelu(F.linear(x, w[:48])) * F.linear(x, w[48:]), 1),
    "twins that are also used apart": (
        lambda x, w: ((a := F.linear(x, w[:48])) * F.linear(x, w[48:]), a),
        1,
    ),
    "siblings": (lambda x, w: (F.linear(x, w[:40]).relu(), F.linear(x, w[40:]) + 1), 1),
    "a norm before": (lambda x, w: F.linear(F.layer_norm(x, [64]), w), 1),
    "rows that are added after": (lambda x, w: (y := x.sin()) + F.linear(y, w[:64]), 1),
    "rows that are returned": (lambda x, w: (y := x.sin(), F.linear(y, w)), 2),
    "rows that are the weights too": (lambda x, w: (y := x.sin()) @ y.t(), 1),
    "a softmax after": (lambda x, w: F.linear(x, w).softmax(-1), 2),
    "reversed columns": (lambda x, w: (y := F.linear(x, w)) + y.flip(-1), 2),
    "a write to its rows": (in_place, 2),
    "a write to its weights": (into_the_weights, 2),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_what_shares_its_launch(pattern, graphs):
    function, launches = PATTERNS[pattern]
    check(function, rand(2, 64, dtype=BF16), rand(96, 64, dtype=BF16))
    assert (graphs[-1][1]["kernels"], graphs[-1][1]["products"]) == (launches, 0)


@pytest.mark.parametrize(
    ("batch", "tokens", "length", "rotate", "launches"),
    [
        (1, 1, 1040, decoding.rotate_halves, 5),
        (1, 3, 40, decoding.rotate_halves, 5),
        (2, 1, 40, decoding.rotate_neighbours, 5),
        (16, 1, 40, decoding.rotate_halves, 5),
    ],
)
def test_a_decoders_layer(batch, tokens, length, rotate, launches, graphs, daemon):
    check(partial(decoding.layer, rotate=rotate), *decoding.layer_inputs(batch, tokens, length))
    summary = graphs[-1][1]
    assert (summary["kernels"], summary["products"], summary["library"]) == (launches, 0, 0)
    assert set(launched(graphs, daemon)) == {"attention", "product"}
    assert largest_buffer(graphs, daemon) <= batch * tokens * 512


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_nvrtc_compiles_a_layer_for(target, graphs):
    torch.compile(decoding.layer, backend="gcd")(*decoding.layer_inputs(1, 1, 1040))
    _, summary = _native.compile(None, graphs[-1][0], target, _install.nvrtc_dir())
    assert summary["kernels"] == 5


@pytest.mark.parametrize(
    "name", ["thin_products", "few_queries", "in_place", "fuse", "batch_kernels"]
)
def test_any_application_can_be_skipped(name, monkeypatch, graphs):
    inputs = decoding.layer_inputs(1, 1, 40, width=32)
    monkeypatch.setattr(Watcher, "skips", lambda *_: ((name, int(name != "few_queries")),))
    check(decoding.layer, *inputs)
    assert next(skipped for known, _, skipped, _ in graphs[-1][1]["passes"] if known == name)


def test_gradients(graphs):
    def function(x, w, v):
        return F.linear(F.linear(x, w).tanh(), v)

    check_gradients(function, *(leaf(*s, dtype=BF16) for s in [(4, 64), (48, 64), (24, 48)]))
    assert applications(graphs, "thin_products") == 2


def test_one_dynamic_graph_has_kernels_for_a_few_tokens_and_for_many(graphs, own_daemon):
    def function(x, w):
        heads = F.linear(x.sin(), w).view(1, -1, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads)

    compiled, w = torch.compile(function, backend="gcd"), rand(32, 2048, dtype=BF16) / 32
    for tokens, entries in [(40, 1), (3, 2), (4, 2), (16, 3), (17, 3), (9, 3), (3, 3)]:
        x = rand(tokens, 2048, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        oracle.assert_values_agree(compiled(x, w), function(x, w), function(x.double(), w.double()))
        listed = json.loads(own_daemon.run("gcd-stat", "list", "--json"))
        assert len(listed) == entries
    plans = [own_daemon.run("gcd-stat", "show", entry["key"]) for entry in listed]
    assert sorted("ThinProduct<" in plan and "FewQueries<" in plan for plan in plans) == [0, 1, 1]
    assert len(graphs) == 1

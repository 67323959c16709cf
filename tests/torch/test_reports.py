"""What gcd-stat says of a PyTorch job."""

import re

import torch
import torch_gcd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_graph_that_is_compiled_in_another_way_is_shown_as_no_failure(own_daemon):
    x, rows = torch.rand(4, 4, device=DEVICE, requires_grad=True), torch.arange(2, device=DEVICE)
    before = torch_gcd.stats()["direct"]
    torch.use_deterministic_algorithms(True)
    try:
        torch.compile(lambda x: x[rows].sin(), backend="gcd")(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch_gcd.stats()["direct"] == before + 1
    report = own_daemon.run("gcd-stat")
    assert re.findall(r"(failures|rerouted) +(\d+)", report) == [
        ("failures", "0"),
        ("rerouted", "1"),
    ]

    own_daemon.emulate("%0 = input f32[2, 2]\n%1 = aten.linalg_matrix_exp(%0)\noutput %1", status=1)
    assert "failures  1" in own_daemon.run("gcd-stat")
    stats = own_daemon.stats()
    assert (stats["failures"], stats["rerouted"]) == (2, 1)
    assert stats["requests"] == sum(
        stats[name] for name in ("hits", "joined", "misses", "failures")
    )

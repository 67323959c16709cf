"""What gcd does around Dynamo's trace of a frame."""

import gc

import pytest
import torch
from support.checks import Counting, rand


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_paused_and_left_as_it_was(was_enabled):
    seen = []

    def failing(module):
        seen.append(gc.isenabled())
        raise KeyboardInterrupt

    compiled = torch.compile(lambda x: x + 1, backend="gcd", options={"pre_grad_passes": [failing]})
    try:
        gc.enable() if was_enabled else gc.disable()
        with pytest.raises(KeyboardInterrupt):
            compiled(rand(4))
        assert seen == [False] and gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_other_backends_are_left_alone():
    def backend(module, inputs):
        assert gc.isenabled()
        return module.forward

    counts = Counting()
    torch.compile(lambda x: x + 1, backend="gcd")(rand(4))
    torch.compile(lambda x: x + 2, backend=backend)(rand(4))
    assert counts["frames_traced"] == 1

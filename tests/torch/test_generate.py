"""transformers' `generate` with a static cache, as the example calls it."""

import os
import runpy
import sys

import pytest
from support import programs
from support.checks import Counting

TOKENS = 8
needs_hub = pytest.mark.skipif(
    os.environ.get("HF_HUB_OFFLINE") == "1", reason="the model hub is out of reach"
)


@pytest.mark.parametrize(
    "model",
    [
        "random-small",
        pytest.param("random-1b", marks=pytest.mark.gpu),
        pytest.param("distilbert/distilgpt2", marks=needs_hub),
    ],
)
@pytest.mark.sanitized(False)
def test_greedy_tokens_are_eagers(model, monkeypatch, capsys):
    example, counts = programs.ROOT / "client/examples/generate.py", Counting()
    monkeypatch.setattr(sys, "argv", [example.name, f"--model={model}", f"--tokens={TOKENS}"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(example), run_name="__main__")
    said = capsys.readouterr().out
    assert not ending.value.code and "the same tokens as eager's" in said
    assert "tokens a second" in said
    assert (counts["direct"], counts["via_aot"], counts["fallbacks"]) == (1, 0, 0)
    assert counts["opaque_steps"] == 0 and counts["cudagraph_replays"] > 0

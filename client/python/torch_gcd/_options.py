"""What a user may pass to torch.compile as `mode` and `options`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch_gcd import _native
from torch_gcd._errors import warn_once
from torch_gcd._graph.rules import Rules
from torch_gcd._private.inductor import inductors_options

# Inductor's modes are accepted, so that a script need change only its backend. Some of them say
# whether to use CUDA graphs.
_MODES = {
    "default": None,
    "lite": None,
    "reduce-overhead": True,
    "max-autotune": None,
    "max-autotune-no-cudagraphs": False,
}

# Those of Inductor's options that mean what one of gcd's does.
_SYNONYMS = {
    "triton.cudagraphs": "cudagraphs",
    "triton.cudagraph_unexpected_rerecord_limit": "cudagraph_rerecord_limit",
    "pre_grad_custom_pass": "pre_grad_passes",
}
_TUNING = ("max_autotune", "max_autotune_gemm")


def _require_known(what: str, given: Any, known: Sequence[Any]) -> None:
    if given not in known:
        raise ValueError(f"gcd: unknown {what} {given!r}; known: {', '.join(map(repr, known))}")


def _in_own_terms(given: Mapping[str, Any]) -> dict[str, Any]:
    """Puts gcd's options in place of Inductor's, and leaves out those that have no meaning here."""
    known = [field.name for field in fields(Options) if field.name != "tunes"]
    own, ignored = {}, []
    for name, value in given.items():
        spelling = str(name).replace("-", "_")  # Inductor takes either
        if name in known:
            own[name] = value
        elif spelling in _TUNING:
            own["tunes"] = own.get("tunes") or bool(value)
        elif synonym := _SYNONYMS.get(spelling):
            if value is not None:
                own.setdefault(synonym, [value] if callable(value) else value)
        elif spelling in inductors_options():
            ignored.append(name)
        else:
            listed = ", ".join(map(repr, known))
            raise ValueError(f"gcd: unknown option {name!r}; known: {listed}, and Inductor's")
    if ignored:
        warn_once(f"gcd: ignoring Inductor's options: {', '.join(sorted(ignored))}")
    return own


@dataclass(frozen=True)
class Options:
    route: str
    op_rules: Rules
    wait: bool
    double_backward: bool
    cudagraphs: bool | None
    cudagraph_rerecord_limit: int
    pre_grad_passes: Sequence[Callable[[Any], object]]
    tunes: bool  # no option has this name

    @staticmethod
    def read(mode: str | None, given: Mapping[str, Any]) -> "Options":
        _require_known("mode", mode or "default", list(_MODES))
        if mode == "lite":
            warn_once(f"gcd: ignoring Inductor's mode {mode!r}")
        given = _in_own_terms(given)

        def choice(name: str, *known: Any) -> Any:
            _require_known(
                name if name == "route" else f"value of {name}", given.get(name, known[0]), known
            )
            return given.get(name, known[0])

        graphs = choice("cudagraphs", "auto", True, False)
        limit = given.get("cudagraph_rerecord_limit", _native.DEFAULT_RERECORD_LIMIT)
        if type(limit) is not int or limit < 0:
            raise ValueError(f"gcd: cudagraph_rerecord_limit must be 0 or more, not {limit!r}")
        passes = given.get("pre_grad_passes", ())
        if not isinstance(passes, list | tuple) or not all(map(callable, passes)):
            raise ValueError(f"gcd: pre_grad_passes must be a list of functions, not {passes!r}")
        return Options(
            choice("route", "auto", "direct", "aot"),
            Rules(given.get("op_rules")),
            choice("wait", True, False),
            choice("double_backward", False, True),
            _MODES[mode or "default"] if graphs == "auto" else bool(graphs),
            min(limit, 2**63),
            passes,
            given.get("tunes") or "max-autotune" in (mode or ""),
        )

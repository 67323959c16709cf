"""What a trace hands back to Dynamo: code with its guards, or word to leave the frame alone."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo import convert_frame, types
from torch._dynamo.exc import Unsupported
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map

from torch_gcd._private.dynamo import hidden_from_dynamo
from torch_gcd._private.frames import Frame

# The modules whose objects, such as sources, are only data.
DATA_MODULES = (
    "torch._dynamo.pgo",
    "torch._dynamo.resume_execution",
    "torch._dynamo.source",
    "torch.fx.immutable_collections",
)


class Skip(NamedTuple):
    """The frame runs as plain Python. The fields say what becomes of it and of its callees."""

    own: int
    callees: int

    @staticmethod
    def of(outcome: Any, frame: Frame) -> "Skip | None":
        """`outcome` is what the trace returned or raised."""
        if isinstance(outcome, BaseException):
            box = frame.arguments.get("convert_frame_box")
            is_fatal = frame.arguments["one_graph"] or not box or box.error_on_graph_break
            if is_fatal or type(outcome) is not Unsupported:
                return None
        elif outcome.guarded_code:
            return None
        if not getattr(outcome, "apply_to_code", True):
            return None
        strategy = outcome.frame_exec_strategy or types.ConvertFrameReturn().frame_exec_strategy
        return Skip(int(strategy.cur_action), int(strategy.recursive_action))

    def outcome(self) -> Any:
        actions = map(types.FrameAction, self)
        return types.ConvertFrameReturn(types.FrameExecStrategy(*actions))


def code_in(outcome: Any) -> CodeType | None:
    guarded = getattr(outcome, "guarded_code", None)
    return guarded.code if guarded else None


def install_globals(frame: Frame, code: CodeType, values: dict[str, Any]) -> None:
    """They stay for as long as `code` lives."""
    CleanupManager.instance[code] = [
        CleanupHook.create(frame.globals, name, value) for name, value in values.items()
    ]


def outcome_with(frame: Frame, code: CodeType, guards: Any) -> Any:
    orig_code_map[code] = frame.code
    convert_frame.output_codes.add(code)
    number = frame.arguments["compile_id"]
    label = f"Torch-Compiled Region: {number}"
    return types.wrap_guarded_code(types.GuardedCode(code, guards, number, label))


# Compiled graphs


def graph_function_in(name: str, installed: Any) -> Any:
    """What the backend returned, if the global is Dynamo's wrapper around that."""
    if not name.startswith("__compiled_fn"):
        return None
    wrapped = getattr(installed, "_torchdynamo_orig_callable", installed)
    return getattr(installed, "_orig_mod", wrapped)


def piece_in(module: Any) -> tuple[Callable[..., Any], bool] | None:
    """Of a graph that was cut up for DDP: its function, and whether it gives a bare tensor."""
    is_piece = type(module).__module__ == "torch._dynamo.backends.distributed"
    return (module.submod, module.unwrap_singleton_tuple) if is_piece else None


# The functions that resume after a graph break


def resume_code(parent: CodeType, line: int, *key: Any) -> CodeType:
    """Made by Dynamo itself, since it can trace no other."""
    return ContinueExecutionCache.lookup(parent, line, *key)


def resume_code_in(installed: Any) -> CodeType | None:
    if type(installed) is not FunctionType:
        return None
    is_maker = installed.__name__ == "_make_fn"
    cells = (cell.cell_contents for cell in installed.__closure__ or ()) if is_maker else ()
    return next((x for x in cells if isinstance(x, CodeType)), installed.__code__)


def resume_function(code: CodeType, scope: dict[str, Any]) -> Any:
    if not code.co_freevars:
        return FunctionType(code, scope)
    return hidden_from_dynamo(lambda closure: FunctionType(code, scope, None, None, closure))

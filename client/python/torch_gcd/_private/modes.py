"""The modes that a thread may be in: autocast, autograd's, and tracing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

_autograd: Any = torch._C._autograd

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
outside_tracing = _disable_current_modes
with_symbolic_sizes = enable_python_dispatcher  # some ops' shape rules need it


def is_in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_inside_function() -> bool:
    """Whether the forward of an autograd.Function is running. Unlike no_grad, it turns this off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_graph_retained() -> bool:
    """By the backward that is running."""
    return bool(_autograd._get_current_graph_task_keep_graph())


def is_wanted(node: Any) -> bool:
    """Whether the backward that is running needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that autograd.grad() has been asked about
        return True


def apply_function(function: Any, *args: Any) -> Any:
    """Function.apply, less its loop in Python over the arguments, which only transforms need."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    base: Any = super(torch.autograd.Function, function)
    return base.apply(*args)


def has_saved_tensor_hooks() -> bool:
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def outside_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """For gcd's own use of autograd, which the checkpoint around a call must not see."""
    if not (_autograd._saved_tensors_hooks_is_enabled() and has_saved_tensor_hooks()):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextmanager
def recording(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Composites reach a dispatch mode whole, with autocast's casts spelled out."""
    grad, shapes = torch.is_grad_enabled(), fake_mode.shape_env
    transforms = torch._C._functorch.get_dynamic_layer_stack_depth()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        fake_mode,
        shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext(),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        # Autocast's cached casts of weights must neither come from outside nor be left behind.
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
            torch.clear_autocast_cache()


def is_inside_vmap() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextmanager
def requiring_grad(fakes: Sequence[torch.Tensor]) -> Iterator[None]:
    """Results do not require a gradient while recording, since autograd is passed over."""
    changed = [fake for fake in fakes if not fake.requires_grad]
    for fake in changed:
        fake.requires_grad = True
    try:
        yield
    finally:
        for fake in changed:
            fake.requires_grad = False


@contextmanager
def under_autograd() -> Iterator[None]:
    """From inside a dispatch mode's handler, ops start from the top again, but for autocast."""
    included = torch._C._dispatch_tls_local_include_set()
    with (
        torch._C._ForceDispatchKeyGuard(included, torch._C.DispatchKeySet.from_raw_repr(0)),
        without_autocast(),
        torch.autograd.set_multithreading_enabled(False),
        outside_saved_tensor_hooks(),
    ):
        yield


def with_autograd_again() -> AbstractContextManager[Any]:
    """Takes back what recording() did to pass autograd over."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def depth_in_fake_mode() -> int:
    """Code that only wants an op's types, as DTensor's sharding does, enters the mode again."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return len(mode.enter_stack) if mode else 0

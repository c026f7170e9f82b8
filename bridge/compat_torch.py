"""Every use of torch's private API, so that a new torch release breaks one file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flaxbridge import versions

versions.require("torch")

_C: Any = torch._C
_Key = _C.DispatchKey


def is_at_least(*release: int) -> bool:
    return versions.release(torch.__version__) >= release


# Operators and their schemas


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    type: str
    default: Any
    keyword_only: bool
    length: int | None
    written: bool


@dataclasses.dataclass(frozen=True)
class Schema:
    name: str
    positional: tuple[Argument, ...]
    keywords: tuple[Argument, ...]
    outs: tuple[str, ...]
    returns: int
    returns_alias: bool

    @property
    def in_place(self) -> bool:
        return bool(self.positional) and self.positional[0].written


@functools.cache
def schema(op: Any) -> Schema:
    arguments = [
        Argument(
            a.name,
            str(a.real_type),
            a.default_value if a.has_default_value() else None,
            a.kwarg_only,
            a.N,
            a.alias_info is not None and a.alias_info.is_write,
        )
        for a in op._schema.arguments
    ]
    return Schema(
        name=op._schema.name.partition("::")[2],
        positional=tuple(a for a in arguments if not a.keyword_only),
        keywords=tuple(a for a in arguments if a.keyword_only and not a.written),
        outs=tuple(a.name for a in arguments if a.keyword_only and a.written),
        returns=len(op._schema.returns),
        returns_alias=any(r.alias_info is not None for r in op._schema.returns),
    )


def is_packet(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverloadPacket)


def is_overload(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def overloads(packet: Any) -> list[Any]:
    """The overloads that the dispatcher knows; a packet also lists TorchScript's own."""
    candidates = (getattr(packet, name) for name in packet.overloads())
    return [op for op in candidates if _C._dispatch_has_kernel(op.name())]


def all_aten_overloads() -> Iterator[Any]:
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def aten_names() -> set[str]:
    names = _C._dispatch_get_all_op_names()
    return {name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::")}


def resolve_overload(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(packet, _C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def library_overload(op: Any) -> Any:
    """The overload behind a `torch.library.custom_op`; anything else as it is."""
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


def python_binding(packet: Any) -> Any:
    """The function that torch's Python code calls for an ATen operator."""
    return getattr(_C._nn, packet.__name__, None) or getattr(_C._VariableFunctions, packet.__name__)


def is_taken_apart(op: Any) -> bool:
    """Whether torch rewrites `op` into other operators before any dispatch mode sees it."""
    return bool(
        _C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)
    )


def torch_decomposition(op: Any) -> Callable[..., Any] | None:
    """Torch's own way to write `op` in terms of other operators, if it has one."""
    if is_taken_apart(op):
        return op.decompose
    if op.namespace in ("prims", "torch_nn") and has_explicit_composition(op):
        return explicit_composition(op)
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


_EXPLICIT_KEYS = (_Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional)


def has_explicit_composition(op: Any) -> bool:
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _EXPLICIT_KEYS)


def explicit_composition(op: Any) -> Callable[..., Any]:
    for key in _EXPLICIT_KEYS:
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return functools.partial(op._op_dk, key)
    raise ValueError(f"{op} has no CompositeExplicitAutograd kernel.")


# Wrapper tensors

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_subclass_functions: Any = _C.DisableTorchFunctionSubclass
no_torch_functions: Any = _C.DisableTorchFunction
parse_to: Any = _C._nn._parse_to
set_data: Any = _C.TensorBase.data.__set__
set_requires_grad: Any = _C.TensorBase.requires_grad.__set__
get_grad: Any = _C.TensorBase.grad.__get__
can_set_data: Any = torch._has_compatible_shallow_copy_type


def is_users_detach() -> bool:
    """Tells `x.detach()` from the copies that autograd makes of the tensors it saves.

    Both reach `__torch_dispatch__` as `aten.detach`, but only a real call has passed the dispatcher.
    """
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.ADInplaceOrView))


def set_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives `tensor` the sizes, strides, dtype and device of `like`."""
    with no_torch_functions(), _C._DisableTorchDispatch():
        set_data(tensor, like)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written; inference tensors keep no count."""
    with no_torch_functions():
        return 0 if tensor.is_inference() else tensor._version


PARAMETER_FLAG = "_is_param"


def become(tensor: torch.Tensor, twin: torch.Tensor) -> None:
    """Turns `tensor` into `twin`, class included, while it keeps its identity and its hooks.

    Unlike `torch.utils.swap_tensors`, it allows views and old graphs that still use the tensor.
    """

    def refuse(gradients: Any) -> None:
        raise RuntimeError("A tensor changed its device between the forward and the backward pass.")

    with plain_torch():
        if tensor.requires_grad and tensor.is_leaf and _C.TensorBase._use_count(tensor) > 1:
            with torch.inference_mode(False):
                torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(refuse)
        hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        _C._swap_tensor_impl(tensor, twin)
        tensor.__class__, twin.__class__ = twin.__class__, tensor.__class__
        tensor.__dict__, twin.__dict__ = twin.__dict__, tensor.__dict__
        for name, registered in hooks.items():
            if registered:
                setattr(tensor, name, registered)


def mark_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    setattr(tensor, PARAMETER_FLAG, True)


_LAZY_VALUE_KEYS = _C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)


def lazy_values_resolved() -> Any:
    """Inside `__torch_dispatch__` torch stops resolving lazily conjugated, negated and zero tensors."""
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VALUE_KEYS
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Runs torch as if no mode, autocast or default device were active."""
    with no_torch_functions(), lazy_values_resolved(), _C._DisableAutocast():
        if _C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Torch's wrapper that hides the handler from Dynamo would import Dynamo and slow every operator.
        return False


@contextlib.contextmanager
def dispatch_mode_on(mode: DispatchMode) -> Iterator[None]:
    """Has `mode` on this thread's stack once. Unlike `with mode:`, it sets no process-wide flag."""
    if any(_C._get_dispatch_stack_at(i) is mode for i in range(_C._len_torch_dispatch_stack())):
        yield
        return
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def function_mode_on(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Has `mode` on this thread's stack once, and torch functions overridable."""
    with _C._EnableTorchFunction():
        if any(_C._get_function_stack_at(i) is mode for i in range(_C._len_torch_function_stack())):
            yield
        else:
            with mode:
                yield


@contextlib.contextmanager
def modes_removed(*modes: Any) -> Iterator[None]:
    """Takes these function and dispatch modes off this thread's stacks, wherever they stand."""

    def replace(functions: list[Any], dispatches: list[Any]) -> None:
        for _ in range(_C._len_torch_function_stack()):
            _C._pop_torch_function_stack()
        for _ in range(_C._len_torch_dispatch_stack()):
            _C._pop_torch_dispatch_stack(None)
        for mode in functions:
            _C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            _C._push_on_torch_dispatch_stack(mode)

    stacks = (
        [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())],
        [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())],
    )
    replace(*([mode for mode in stack if mode not in modes] for stack in stacks))
    try:
        yield
    finally:
        replace(*stacks)


enter_autocast: Any = torch.amp.autocast_mode._enter_autocast


def has_users_backward(node: Any) -> bool:
    """Whether a node of torch's graph is a custom autograd.Function, other than those of `torch.cond` and its kind."""
    return hasattr(node, "_forward_cls") and not node._forward_cls.__module__.startswith(
        "torch._higher_order_ops"
    )


def hidden_from_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing Dynamo in a program that never uses it."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compile_is_watching():
            return torch.compiler.disable(fn)(*args, **kwargs)
        return fn(*args, **kwargs)

    return call


def dynamo_captures_rnns() -> Any:
    """A context in which an RNN stays in Dynamo's graph. By default it is a break, and runs in torch."""
    return torch._dynamo.config.patch(allow_rnn=True)


@contextlib.contextmanager
def unoptimised(script: Any) -> Iterator[None]:
    """Runs a TorchScript function or method as it is written, and leaves no plan of that behind."""
    script._debug_flush_compilation_cache()
    try:
        with torch.jit.optimized_execution(False):
            yield
    finally:
        script._debug_flush_compilation_cache()


def compile_ignored() -> Any:
    """A context in which code under `torch.compile` runs as plain Python."""
    if "torch._dynamo" not in sys.modules or _C._dynamo.eval_frame.get_eval_frame_callback():
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def default_device() -> torch.device | None:
    """The device of `with torch.device(...)` or `torch.set_default_device`, if one is set."""
    return getattr(getattr(torch.utils, "_device", None), "CURRENT_DEVICE", None)


def is_default_generator(generator: torch.Generator) -> bool:
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


def backward_keeps_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    """Whether `checkpoint`, `save_on_cpu` or the like takes charge of what is saved for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


@contextlib.contextmanager
def outside_callers_autograd() -> Iterator[None]:
    """Hides the block from the saved-tensor hooks and the `torch.func` transformations around it."""
    with contextlib.ExitStack() as stack:
        if in_func_transform():
            from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

            stack.enter_context(temporarily_clear_interpreter_stack())
        if has_saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
        yield


# True while torch.compile looks at every Python frame that starts.
compile_is_watching: Any = _C._dynamo.eval_frame.get_eval_frame_callback
from_capsule: Any = _C._from_dlpack


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` for each pair, in few kernels."""
    groups: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault(target.dtype, []).append((target, source.to(target.dtype)))
    for pairs in groups.values():
        if len(pairs) == 1:
            pairs[0][0].copy_(pairs[0][1])
        else:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def is_builtin_function(fn: Any) -> bool:
    return isinstance(fn, types.BuiltinFunctionType | types.MethodDescriptorType)


def without_override_check(fn: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body instead of calling overrides."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**fn.__globals__, **dict.fromkeys(checks, lambda *tensors: False)}
    copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


# Custom autograd functions

# Until torch 2.13, `Function.apply` ends in `super().apply`, so a method of the parent catches even an alias
# that was bound earlier. Since then it is written in C.
APPLY_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
APPLY_OWNER: Any = (
    torch.autograd.Function if APPLY_IS_NATIVE else torch.autograd.function._SingleLevelFunction
)
FUNCTION_METACLASS = type(torch.autograd.Function)
# The attribute of a function's class that makes its `ctx`.
NODE_CLASS = "_backward_cls"


def in_func_transform() -> bool:
    return bool(_C._are_functorch_transforms_active())


def needs_transformable_function() -> bool:
    """Whether `torch.func` or forward-mode AD is running, for which a backward method is not enough."""
    return in_func_transform() or torch.autograd.forward_ad._current_level >= 0


def func_unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def native_function_apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


# Modules and containers

CAUSAL_MASK_DETECTOR = torch.nn.modules.transformer, "_detect_is_causal_mask"
BATCH_NORM_FORWARD = torch.nn.modules.batchnorm._BatchNorm, "forward"
LEGACY_BACKWARD_HOOK = torch.nn.Module, "_get_backward_hooks"
SCRIPT_CALLS = (_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__")
COND = (torch, "cond"), (torch._higher_order_ops, "cond")
WHILE_LOOP = (torch, "while_loop"), (torch._higher_order_ops, "while_loop")
IS_ALL_TRUE = torch._is_all_true, torch.Tensor._is_all_true
can_nest_by_mask: Any = torch._nested_tensor_from_mask_left_aligned


def causal_bias_type() -> Any:
    """The class of `causal_lower_right` and its kin if it was imported, which takes seconds; else None."""
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)


def module_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def child_slots(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


# What torch keeps on every module for its own bookkeeping.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
# Caches of the parameters, which RNNs rebuild whenever those are replaced.
DERIVED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})


def structure_of(module: torch.nn.Module) -> tuple[Any, ...]:
    """Changes when a module's children or the hooks around its calls do."""
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return *module._modules.values(), *(key for registry in hooks for key in registry)


def pickled_tensor_builder(*, names_dtype: bool) -> Callable[..., Any]:
    """What `torch.save` records as making a tensor. Dtypes without a storage class are named in the call."""
    return torch._utils._rebuild_tensor_v3 if names_dtype else torch._utils._rebuild_tensor_v2


# Symbolic sizes and exported programs


class SymbolTable:
    """Torch's `ShapeEnv`: symbols with example values and ranges, and the guards that code put on them."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env: Any = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(
            shape_env=self.env, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )

    def new(self, example: int, low: int, high: int | None) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size_{len(self.env.var_to_range)}")
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.env._constrain_range(symbol, low, sys.maxsize - 1 if high is None else high)
        return symbol

    def size(self, expression: Any) -> Any:
        return self.env.create_symintnode(expression, hint=None)

    def assume(self, condition: Any) -> None:
        self.env.evaluate_expr(condition)

    def guards(self, start: int) -> list[Any]:
        return [guard.expr for guard in self.env.guards[start:]]

    def is_fixed(self, symbol: Any) -> bool:
        return bool(self.env.replace(symbol).is_number)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Meta kernels take symbolic sizes only from fake tensors."""
        with self.mode, symbolic_kernels(), self.env.suppress_guards():
            yield


def symbolic_kernels() -> Any:
    """A context in which torch prefers its Python kernels, since many in C++ would fix a symbolic size."""
    return _C._EnablePythonDispatcher()


def expression_of(number: Any) -> Any:
    """The SymPy expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return number.node.expr


def example_of(size: Any) -> int | None:
    return size.node.hint


def guards_around(size: Any) -> list[Any]:
    """All that the trace which made this `SymInt` assumed of its symbols."""
    env = size.node.shape_env
    return [env.replace(guard.expr) for guard in env.guards]


def unflatten_inputs(program: Any, leaves: list[Any]) -> Any:
    """The `(args, kwargs)` of an exported program, from one value for each of its inputs."""
    return program.call_spec.in_spec.unflatten(leaves)

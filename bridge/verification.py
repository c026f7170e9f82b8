"""`verify`: does this module give torch's answer through the bridge, and if not, where does it first part?"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import torch_modes, torch_ops
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.environment import Environment, disable_temporarily
from flaxbridge.interop import JittableModule
from flaxbridge.interop.jittable import unwrapped
from flaxbridge.tensor.context import context

Values = dict[str, torch.Tensor]

# Bounds on the relative L2 error, by the width of the narrowest float in the run. Gradients get ten times more.
_BOUNDS = {1: 1e-1, 2: 2e-2, 4: 1e-4, 8: 1e-9}
_DROPOUT_DRAWS = (torch.ops.aten.bernoulli_, torch.ops.aten.native_dropout)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if `ok`, and prints as a summary."""

    ok: bool
    differences: dict[str, float] = dataclasses.field(default_factory=dict)
    """The outputs, gradients and buffers that differ, each with its relative error."""
    module: str | None = None
    """The first submodule that fails or whose output differs; "" is the module itself."""
    op: str | None = None
    """The first operator that is missing or differs from torch's on the same inputs."""
    error: Exception | None = None
    """What the compiled call raised."""
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            "Outputs, gradients and buffers match torch."
            if self.ok
            else "The compiled module differs from torch."
        ]
        lines += [f"First module: {self.module or '(the module itself)'}"] * (self.module is not None)
        lines += [f"First operator: {self.op}"] * (self.op is not None)
        lines += [f"{type(self.error).__name__}: {self.error}"] * (self.error is not None)
        lines += [
            f"{name}: relative error {error:.2g}" for name, error in list(self.differences.items())[:10]
        ]
        return "\n  ".join([*lines, *self.notes])


def verify(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Runs one copy of a module in plain torch and one compiled, and compares outputs, gradients and buffers.

    The module and the arguments are left as they are. Layers that draw only in training, such as dropout,
    run in eval mode; other random draws are made by torch and given to both copies.

    Example:
        report = flaxbridge.verify(model, images)
        assert report.ok, report
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"verify takes a torch.nn.Module and its arguments, not a {type(module).__name__}.")
    env = Environment(dataclasses.replace(context.environment.config))
    env.overrides = dict(context.environment.overrides)
    with disable_temporarily(), torch.inference_mode(False), randomness.rewound():
        case = _Case(unwrapped(module), args, kwargs)
        notes = case.silence_dropout()
        with _Draws(case.stack) as draws:
            expected, expected_steps = case.run(lambda model: model, record=True)
        draws.replay_in(env)
        try:
            with env, warnings.catch_warnings():
                warnings.simplefilter("error", errors.NotTraced)
                actual, _ = case.run(JittableModule)
        except Exception as raised:  # noqa: BLE001 - It is the finding.
            error: Any = raised.__cause__ if isinstance(raised, errors.NotTraced) else raised
            op = str(error.op) if isinstance(error, errors.MissingOperatorError) else None
            return Report(False, module=case.innermost(), op=op, error=error, notes=notes)
        differences = _differences(actual, expected)
        if differences and not draws.results:
            differences = case.beyond_rounding(differences, actual, expected)
        if not differences:
            return Report(True, notes=notes)
        with env:
            _, steps = case.run(JittableModule, record=True)
            op, op_module = case.first_wrong_operator(env)
    first = next(iter(_differences(steps, expected_steps)), None)
    return Report(
        False, differences, op_module if first is None else first.rpartition(" #")[0], op, notes=notes
    )


def _error(actual: torch.Tensor | None, expected: torch.Tensor, floor: float = 0.0) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if not dtypes.is_inexact(expected.dtype):
        return 0.0 if torch.equal(actual, expected) else math.inf
    a, e = (t.to(torch.complex128 if expected.is_complex() else torch.float64) for t in (actual, expected))
    gap = (
        torch.where((a == e) | (a.isnan() & e.isnan()), 0, a - e).norm().nan_to_num(math.inf, math.inf).item()
    )
    return gap and gap / max(_norm(e), floor, 1e-300)


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor[tensor.isfinite()].abs().double().norm())


def _floors(expected: Values) -> dict[str, float]:
    # A gradient that is zero but for rounding, such as a bias before a norm, is measured against the others.
    gradients = [name for name in expected if name.startswith("gradient")]
    return dict.fromkeys(gradients, max((_norm(expected[name]) for name in gradients), default=0.0) / 1000)


def _differences(actual: Values, expected: Values) -> dict[str, float]:
    widths = [t.dtype.to_real().itemsize for t in expected.values() if dtypes.is_inexact(t.dtype)]
    bound, floors, found = _BOUNDS[min(widths, default=4)], _floors(expected), {}
    for name, wanted in expected.items():
        got = actual.get(name)
        error = (
            _error(got, wanted, floors.get(name, 0.0))
            if got is None or got.dtype == wanted.dtype
            else math.inf
        )
        if error > bound * (10 if name in floors else 1):
            found[name] = error
    return found | dict.fromkeys(actual.keys() - expected.keys(), math.inf)


class _Draws(torch_modes.DispatchMode):
    """Notes what torch's random operators give, so that the bridge can be given the same.

    `stack` has the names of the modules that are running, and `with_dropout` gets those that draw a mask.
    """

    def __init__(self, stack: list[str]) -> None:
        super().__init__()
        self.results: dict[Any, list[Any]] = {}
        self.stack = stack
        self.with_dropout: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        with torch_modes.lazy_values_resolved():
            result = func(*args, **(kwargs or {}))
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            self.results.setdefault(func, []).append(trees.map_leaves(torch.clone, result, trees.is_tensor))
            if self.stack and func.overloadpacket in _DROPOUT_DRAWS:
                self.with_dropout.add(self.stack[-1])
        return result

    def replay_in(self, env: Environment) -> None:
        def replay(op: Any, results: Iterator[Any]) -> Callable[..., Any]:
            if torch_ops.schema(op).in_place:
                return lambda target, *args, **kwargs: target.copy_(next(results))
            return lambda *args, **kwargs: next(results)

        for op, results in self.results.items():
            env.override_op_definition(op, replay(op, itertools.cycle(results)))


class _Recorded(torch.nn.Module):
    """A module that also returns what each of its submodules gave, in the order in which they finished."""

    def __init__(self, model: torch.nn.Module, stack: list[str], record: bool) -> None:
        super().__init__()
        self.model = model
        self.note = lambda: (stack, record)  # Behind a function, so that the compile cache doesn't watch it.

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Values]:
        stack, record = self.note()
        steps: Values = {}

        def leave(module: Any, args: Any, output: Any) -> None:
            name = stack.pop()
            for tensor in trees.flatten(output, trees.is_tensor)[0] if record else ():
                steps[f"{name} #{len(steps)}"] = tensor.detach().clone()

        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, a, name=name: stack.append(name))
                )
                hooks.enter_context(module.register_forward_hook(leave))
            return self.model(*args, **kwargs), steps


class _Case:
    """A private copy of a module and its arguments, on the CPU."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self.module = copy.deepcopy(module).cpu()
        self.arguments = _fresh((args, kwargs), lambda tensor: tensor.cpu())
        self.stack: list[str] = []

    def innermost(self) -> str | None:
        return self.stack[-1] if self.stack else None

    def silence_dropout(self) -> tuple[str, ...]:
        with _Draws(self.stack) as draws:
            self.run(lambda model: model)
        silenced = sorted(name for name in draws.with_dropout if self.module.get_submodule(name).training)
        for name in silenced:
            self.module.get_submodule(name).training = False
        return (f"{len(silenced)} modules with dropout ran in eval mode.",) if silenced else ()

    def run(
        self,
        wrap: Callable[[torch.nn.Module], Any],
        convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
        record: bool = False,
    ) -> tuple[Values, Values]:
        """The outputs, buffers and gradients of a new copy; and the outputs of its submodules."""
        self.stack.clear()
        model, (args, kwargs) = copy.deepcopy(self.module), _fresh(self.arguments, convert)
        model.zero_grad()
        inputs = [t for t in trees.flatten((args, kwargs), trees.is_tensor)[0] if t.requires_grad]
        result, steps = wrap(_Recorded(model, self.stack, record))(*args, **kwargs)
        outputs = trees.flatten(result, trees.is_tensor)[0]
        generator, moving = torch.Generator().manual_seed(0), [y for y in outputs if y.requires_grad]
        with torch_modes.plain_torch():
            cotangents = [torch.randn(y.shape, generator=generator) for y in moving]
        if moving:
            torch.autograd.backward(moving, [c.to(y) for c, y in zip(cotangents, moving, strict=True)])
        named = [*model.named_parameters(), *((f"input {i}", t) for i, t in enumerate(inputs))]
        values = {f"output {i}": y for i, y in enumerate(outputs)}
        values |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
        values |= {f"gradient of {name}": t.grad for name, t in named if t.grad is not None}
        return tuple({name: t.detach().cpu() for name, t in group.items()} for group in (values, steps))  # type: ignore[return-value]

    def beyond_rounding(
        self, differences: dict[str, float], actual: Values, expected: Values
    ) -> dict[str, float]:
        """Drops the differences where torch's own result is about as far from its float64 one."""
        try:
            exact, _ = self.run(lambda m: m.double(), lambda t: t.double() if t.is_floating_point() else t)
        except (RuntimeError, TypeError):
            return differences  # The module fixes its own dtypes, so every difference stands.
        floors = _floors(expected)

        def is_rounding(name: str) -> bool:
            if name not in exact or math.isinf(differences[name]):
                return False
            ours, torchs = (
                _error(run[name], exact[name], floors.get(name, 0.0)) for run in (actual, expected)
            )
            return ours <= 4 * torchs

        return {name: error for name, error in differences.items() if not is_rounding(name)}

    def first_wrong_operator(self, env: Environment) -> tuple[str | None, str | None]:
        """Runs eagerly with each operator checked. Gives the first that differs, and the module it is in."""
        env.config.debug_accuracy_for_each_op = True
        try:
            self.run(env.to_xla, env.to_xla)
        except errors.OperatorMismatchError as error:
            return str(error.op), self.innermost()
        return None, None


def _fresh(arguments: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def copied(tensor: torch.Tensor) -> torch.Tensor:
        return convert(tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    tensors, spec = trees.flatten(arguments, trees.is_tensor)
    return trees.unflatten(spec, trees.map_once(copied, tensors))

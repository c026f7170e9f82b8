"""What the current thread is in the middle of: environments, traces, key streams and operators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from flaxbridge.base.compat import jax_core

if TYPE_CHECKING:
    from flaxbridge.dispatch.environment import Environment
    from flaxbridge.dispatch.randomness import KeyStream
    from flaxbridge.tensor.checks import Ledger
    from flaxbridge.tensor.tensor import Tensor

next_serial = itertools.count().__next__


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of torch code from JAX. All its tensors are bridge tensors."""

    parent: Scope | None
    differentiable: bool = True
    """False when nothing will differentiate the trace, so that no gradient needs stopping."""
    first_serial: int = dataclasses.field(default_factory=next_serial)
    captured: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The older tensors that the code read, by id."""
    substitutes: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The traced tensors that stand in for older ones, by the older one's id."""
    stand_in_for: Callable[[torch.Tensor], Tensor | None] | None = None
    """Gives the same for an older tensor that shares memory with a module's own."""
    data_writes: list[tuple[Any, int]] = dataclasses.field(default_factory=list)
    """Each storage that was written through `.data`, with the number that torch's next node would have had."""
    copies: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    arguments: set[int] = dataclasses.field(default_factory=set)
    """The ids of the traced tensors that stand for arguments whose `.grad` the caller can see."""
    device: torch.device | None = None
    """Where a compiled call's tensors are, if its results are to be on torch's devices."""
    on_host: set[Any] = dataclasses.field(default_factory=set)
    """The storages that torch would have on the CPU, though that device is a GPU."""
    moves: list[str] = dataclasses.field(default_factory=list)
    """Each move of a tensor off that device. The jaxpr has it as the name of the moved value."""
    tracked_from_start: set[int] = dataclasses.field(default_factory=set)
    """The ids of the traced tensors that the code made require grad before it used them."""
    nodes: dict[Any, int] = dataclasses.field(default_factory=dict)
    """Those of torch's graph that the user's code has looked at, with the number of hooks that they had then."""
    dead_ends: set[Any] = dataclasses.field(default_factory=set)
    """The nodes to which a custom `backward` gives None."""
    late_reads: list[Any] = dataclasses.field(default_factory=list)
    """What its gradient hooks and custom `backward` methods have read of Python's state."""
    knows_gradients: bool = False
    """Only those of its tensors that require grad will get a gradient. Under JAX or `torch.func`, any may."""
    assigned: set[str] = dataclasses.field(default_factory=set)
    """The names under which `functional_call` has put new tensors into the dicts that it was given."""
    takes_gradients: bool = False
    """The code called `jax_value_and_grad`."""


@functools.cache
def _default_environment() -> Environment:
    from flaxbridge.dispatch.environment import default_env

    return default_env()


@dataclasses.dataclass(eq=False)
class Region:
    """Checkpointed code. JAX gives it an inner trace, but its tensors belong to the trace around it."""

    owner: Any
    trace: Any = None
    cells: dict[tuple[Any, str], Any] = dataclasses.field(default_factory=dict)
    """The objects and attributes that may have been given a value of the inner trace, with what they held."""


class Context(threading.local):
    def __init__(self) -> None:
        self.environments: list[Environment] = []
        self.exits: list[contextlib.ExitStack] = []
        self.global_entry: int | None = None
        """Which of the environments `enable_globally` entered."""
        self.overriding: list[Any] = []
        """The torch functions whose user-given definitions are running."""
        self.scope: Scope | None = None
        self.scopes_entered = 0
        self.baked: dict[int, torch.Tensor] | None = None
        """The older tensors whose values a program of the user's own takes in, by id."""
        self.closed_over: dict[int, torch.Tensor] | None = None
        """The weights that the torch code inside a call of a JAX function has closed over, by id."""
        self.keys: KeyStream | None = None
        self.properties: dict[tuple[int, str], Any] = {}
        self.running: list[Any] = []
        """The operators whose decompositions are running, outermost first."""
        self.applying: type | None = None
        """The custom function that has been handed to torch, until torch starts on it."""
        self.backward_depth = 0
        """How many backward methods of custom functions are being traced, one inside the other."""
        self.draws = 0
        """How many keys this thread has taken from torch's generator."""
        self.uses_of_keys = 0
        """How many of those were for random numbers, and not only handed to an inner trace."""
        self.autocast_device: str | None = None
        """The kind of device whose autocast the running trace follows."""
        self.rare_shapes = False
        """A compiled call is running as Python, since its shapes are rare."""
        self.region: Region | None = None
        self.ledger: Ledger | None = None
        self.reader: Callable[[Any], Any] | None = None
        """Gives Python the value of a tracer, in a trace that may break."""
        self.around_jax: Callable[..., Any] | None = None
        """Gradient accumulation's, which makes each call of JAX code and so sees whether it mixes examples."""
        self.observer: Callable[..., Any] | None = None
        """`explain`'s, called with each program before it has an effect, and with each of Dynamo's breaks."""

    @property
    def environment(self) -> Environment:
        return self.environments[-1] if self.environments else _default_environment()

    def owning_trace(self) -> Any:
        """The trace that new tensors belong to, and whose tensors may be written."""
        trace, region = jax_core.current_trace(), self.region
        return region.owner if region is not None and region.trace is trace else trace

    def will_write(self, holder: Any, name: str) -> None:
        if self.region is not None:
            self.region.cells.setdefault((holder, name), getattr(holder, name))

    def scopes(self) -> Iterator[Scope]:
        """Innermost first."""
        scope = self.scope
        while scope is not None:
            yield scope
            scope = scope.parent

    def call_device(self) -> torch.device | None:
        return next((scope.device for scope in self.scopes() if scope.device is not None), None)

    def tracing(self) -> bool:
        return self.scope is not None or jax_core.current_trace() is not None

    def may_differentiate(self) -> bool:
        """Whether JAX may differentiate what runs now."""
        return jax_core.current_trace() is not None and (self.scope is None or self.scope.differentiable)

    def is_differentiated(self) -> bool:
        """Whether JAX may differentiate what runs now, and torch would too."""
        return bool(self.environments) and self.may_differentiate() and torch.is_grad_enabled()

    def blocks_gradient(self) -> bool:
        """Whether JAX may differentiate what runs now, while torch would not."""
        # Torch's decompositions switch grad mode for reasons of their own, so only the outermost call counts.
        if self.running or torch.is_grad_enabled() or not self.may_differentiate():
            return False
        if not self.environments:
            raise RuntimeError(
                "Torch code runs with grad mode off inside a JAX transformation, and outside `with env:` a "
                "no_grad block can't be told from a custom autograd.Function, whose gradient would vanish. "
                "Run it inside `with env:`, or through interop.jax_view."
            )
        return True


context = Context()

"""Makes Flax's layers follow what was set on the torch side: modes, attributes and autocast."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen, nnx

from flaxbridge.base import trees
from flaxbridge.interop.pure import names_keyword
from flaxbridge.nn import autocast, pauses

Method = str | Callable[..., Any] | None
Path = tuple[str, ...]

# The names that Flax code gives its mode switch, with the value that means training.
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
NNX_FLAGS = "deterministic", "use_running_average"
# Part of JAX's cache keys, so that a layer under `linen.jit` is traced again for other settings.
_IN_LINEN = jax.make_user_context()


class Settings(NamedTuple):
    """What a call depends on besides its arguments."""

    training: bool | None
    """None until `train()` or `eval()` is called."""
    method: Method
    autocast: autocast.Policy | None
    modes: tuple[tuple[Path, bool], ...] = ()
    """The layers with a mode of their own, parents first."""
    assigned: tuple[tuple[Path, str, trees.Spec], ...] = ()
    """The attributes that were set on layers."""
    top: Path = ()
    """The layer that is called."""
    paused: tuple[tuple[Path, Path, pauses.Reason], ...] = ()
    """The layers at which torch takes over: the path, the child's place, and why."""

    def children_at(self, path: Path) -> list[tuple[Path, pauses.Reason]]:
        return [(place, reason) for own, place, reason in self.paused if own == path]

    def mode_at(self, path: Path) -> bool | None:
        return next((mode for top, mode in reversed(self.modes) if path[: len(top)] == top), None)

    def assigned_at(self, path: Path, layer: Any) -> dict[str, Any]:
        found = {name: spec for place, name, spec in self.assigned if place == path}
        return {name: trees.unflatten(spec, ()) for name, spec in found.items() if name in vars(layer)}


def not_given(fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a method that the call leaves out, with their defaults."""
    parameters = list(inspect.signature(fn).parameters.values())[1:]
    given = {*_positions(fn)[: len(args)], *kwargs}
    return {p.name: p.default for p in parameters if p.name not in given}


def _positions(fn: Callable[..., Any]) -> list[str]:
    return [p.name for p in list(inspect.signature(fn).parameters.values())[1:] if p.kind < p.VAR_POSITIONAL]


def _flags_of(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[set[str], set[str]]:
    """The flags that the call gives, and the others that the method takes."""
    given = MODE_FLAGS.keys() & {*_positions(fn)[: len(args)], *kwargs}
    return given, {flag for flag in MODE_FLAGS.keys() - given if names_keyword(fn, flag)}


def _is_open(fn: Callable[..., Any]) -> bool:
    """Whether it takes `**kwargs` and no flag of its own, and so may pass one on."""
    parameters = inspect.signature(fn).parameters.values()
    return any(p.kind is p.VAR_KEYWORD for p in parameters) and not _flags_of(fn, (), {})[1]


def flags_to_set(
    fn: Any, args: Any, kwargs: Any, is_set: bool, layers_know: bool, names: Any = MODE_FLAGS
) -> set[str]:
    """Those that the call leaves out. Until a mode `is_set`, one with a default keeps it."""
    defaults = not_given(fn, args, kwargs)
    flags = {flag for flag in {*names} - {*_positions(fn)[: len(args)], *kwargs} if names_keyword(fn, flag)}
    if not is_set:
        return {flag for flag in flags if defaults.get(flag) is inspect.Parameter.empty}
    # A default of None leaves the choice to layers that have a mode.
    return {flag for flag in flags if not layers_know or defaults.get(flag, False) is not None}


def _with_flags(fn: Any, args: Any, kwargs: Any, flags: Any, training: bool) -> tuple[Any, Any]:
    values = {flag: training == MODE_FLAGS[flag] for flag in flags}
    positional = [values.pop(name, x) for name, x in zip(_positions(fn), args, strict=False)]
    return (*positional, *args[len(positional) :]), kwargs | values


def _switched_configs(attributes: Mapping[str, Any], training: bool) -> dict[str, Any]:
    """Copies of the config objects among `attributes` that hold a mode flag, in this mode."""
    found = {}
    for name, config in attributes.items():
        is_flax = name.startswith("_pytree") or isinstance(config, linen.Module | nnx.Pytree | nnx.Variable)
        if is_flax or trees.split(config) is None:
            continue
        get = config.get if isinstance(config, Mapping) else lambda flag, x=config: getattr(x, flag, None)
        if not (flags := {f: training == on for f, on in MODE_FLAGS.items() if get(f) is (training != on)}):
            continue
        if isinstance(config, Mapping):
            found[name] = type(config)({**config, **flags})  # type: ignore[call-arg]
        elif isinstance(config, tuple):
            found[name] = config._replace(**flags)  # type: ignore[attr-defined]
        else:
            found[name] = copy.copy(config)
            for flag, value in flags.items():
                object.__setattr__(found[name], flag, value)
    return found


def _own_fields(layer: linen.Module) -> dict[str, Any]:
    return {x.name: getattr(layer, x.name, None) for x in dataclasses.fields(layer) if x.name != "parent"}


@contextlib.contextmanager
def in_linen(module: linen.Module, fn: Any, settings: Settings, args: Any, kwargs: Any) -> Iterator[Any]:
    """A block that applies the method `fn`. It gives the keyword arguments, with the mode among them."""
    given, taken = _flags_of(fn, args, kwargs)
    # Linen refuses a flag that is given both as a field and as an argument.
    taken -= {name for name, value in _own_fields(module).items() if value is not None}
    training, has_switch = settings.training is not False, bool(given or taken)
    # For each running method, whether a flag would have reached it through the `**kwargs` of all its callers.
    passes_on = [not has_switch and _is_open(fn)]
    # If no argument switches the mode, layers have it from fields or from elsewhere, and `eval()` overrules those.
    overall = None if has_switch or training else False

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, own = context.module, getattr(context.orig_method, "func", context.orig_method)
        if layer.scope is None:
            return method(*args, **kwargs)
        children = settings.children_at(layer.path) if context.method_name == "__call__" else []
        return pauses.through(children, own, functools.partial(adjusted, method, layer, own), *args, **kwargs)

    def adjusted(method: Any, layer: linen.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        fields, mode = _own_fields(layer), settings.mode_at(layer.path)
        mode, changes = overall if mode is None else mode, settings.assigned_at(layer.path, layer)
        if mode is not None or (settings.training is not None and not given):
            changes |= _switched_configs(fields, training if mode is None else mode)
        if mode is not None or passes_on[-1]:
            fixed = {flag for flag in MODE_FLAGS if fields.get(flag) is not None}
            passed, others = _flags_of(own, args, kwargs)
            flags = (others if mode is None else others | passed) - fixed
            args, kwargs = _with_flags(own, args, kwargs, flags, training if mode is None else mode)
            changes |= {} if mode is None else {flag: mode == MODE_FLAGS[flag] for flag in fixed}
        policy = settings.autocast if autocast.applies_to(layer) else None
        changes |= {} if policy is None else {"dtype": policy.dtype}
        before = {name: vars(layer)[name] for name in changes}
        vars(layer).update(changes)  # The bound layer is this call's own copy.
        passes_on.append(passes_on[-1] and _is_open(own))
        try:
            return autocast.finish(policy, method(*args, **kwargs), (args, kwargs))
        finally:
            passes_on.pop()
            vars(layer).update(before)

    key = settings._replace(method=None), overall, passes_on[0], bool(given)
    with _IN_LINEN(key), linen.intercept_methods(intercept):
        yield _with_flags(fn, args, kwargs, taken, training)[1]


def nnx_nodes(module: nnx.Module, kinds: Any = nnx.Module) -> dict[Path, Any]:
    """By path, parents first."""
    found = {tuple(map(str, path)): x for path, x in nnx.iter_graph(module) if isinstance(x, kinds)}
    return dict(sorted(found.items(), key=lambda item: len(item[0])))


def nnx_flags(layer: nnx.Module) -> dict[str, Any]:
    return {flag: vars(layer)[flag] for flag in NNX_FLAGS if flag in vars(layer)}


def as_nnx_flags(kwargs: Mapping[str, Any]) -> dict[str, bool]:
    """What the mode flags among a call's arguments mean for the two that NNX's layers have."""
    given = {flag: kwargs[flag] != on for flag, on in MODE_FLAGS.items() if type(kwargs.get(flag)) is bool}
    return {own: x for flag, x in given.items() for own in NNX_FLAGS if MODE_FLAGS[flag] or flag == own}


def set_in_nnx(module: nnx.Module, settings: Settings) -> None:
    """Until the user sets a mode, layers keep theirs: some may be frozen on purpose."""
    layers = nnx_nodes(module)
    for top, mode in (((), settings.training), *settings.modes):
        below = [path for path in layers if path[: len(top)] == top] if mode is not None else []
        for own in (vars(layers[path]) for path in below):
            own.update({flag: mode for flag in ("training", "is_training") if type(own.get(flag)) is bool})
        for path in below:
            if len(path) == len(below[0]):  # A plain list of layers has no `train()`.
                layers[path].train() if mode else layers[path].eval()
            vars(layers[path]).update(_switched_configs(vars(layers[path]), bool(mode)))
    for path, layer in layers.items():
        vars(layer).update({flag: False for flag, value in nnx_flags(layer).items() if value is None})
        vars(layer).update(settings.assigned_at(path, layer))


def prepare_nnx_call(module: nnx.Module, fn: Any, settings: Settings, args: Any, kwargs: Any) -> Any:
    """Changes the call's own copy of the module. Gives the keyword arguments, with the mode among them."""
    layers, (given, taken) = nnx_nodes(module), _flags_of(fn, args, kwargs)
    # If no argument switches the mode, `eval()` reaches the arguments of all layers, and `train()` those that a
    # flag would reach through `**kwargs`.
    overall = None if given or taken or (settings.training and not _is_open(fn)) else settings.training
    closed = [
        p
        for p, x in layers.items()
        if overall and p != settings.top and callable(x) and not _is_open(type(x).__call__)
    ]
    for path, layer in layers.items():
        mode = settings.mode_at(path)
        if mode is None and not any(
            path[: len(p)] == p != path for p in closed if len(p) > len(settings.top)
        ):
            mode = overall
        flags = (
            ()
            if mode is None or not callable(layer)
            else flags_to_set(type(layer).__call__, (), {}, True, True)
        )
        policy = settings.autocast if autocast.applies_to(layer) else None
        if policy is not None:
            layer.dtype = policy.dtype
        # An argument from its parent would overrule the layer's own mode.
        overruled = settings.mode_at(path) is not None and callable(layer) and bool(nnx_flags(layer))
        if overruled or flags or (policy and policy.restores):
            cls = _intercepted(layer.__class__, overruled, mode if flags else None, policy)
            object.__setattr__(layer, "__class__", cls)
        if callable(layer) and (children := settings.children_at(path)):
            _refuse_shared(module, layer, children)
            object.__setattr__(layer, "__class__", _paused(layer.__class__, tuple(children)))
    flags = flags_to_set(
        fn, args, kwargs, settings.training is not None, any(map(nnx_flags, layers.values()))
    )
    return _with_flags(fn, args, kwargs, () if given else flags, settings.training is not False)[1]


@functools.cache
def _intercepted(base: Any, overruled: bool, mode: bool | None, policy: autocast.Policy | None) -> Any:
    @functools.wraps(base.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _flags_of(base.__call__, args, kwargs)[0]
        if overruled:
            args, kwargs = _with_flags(base.__call__, args, kwargs, given, not any(nnx_flags(self).values()))
        if mode is not None and not given:
            flags = flags_to_set(base.__call__, args, kwargs, True, True)
            args, kwargs = _with_flags(base.__call__, args, kwargs, flags, mode)
        return autocast.finish(policy, base.__call__(self, *args, **kwargs), (args, kwargs))

    return type(base)(base.__name__, (base,), {"__call__": call})


@functools.lru_cache(1024)
def _paused(base: Any, children: tuple[tuple[Path, pauses.Reason], ...]) -> Any:
    @functools.wraps(base.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(base.__call__, self)
        return pauses.through(list(children), base.__call__, own, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call})


def _refuse_shared(module: nnx.Module, layer: nnx.Module, children: list[tuple[Path, pauses.Reason]]) -> None:
    """In torch, a layer that is replaced under one name stays under its others."""
    for place in (place for place, reason in children if reason == "replaced"):
        held = [dict(vars(x)) for x in nnx_nodes(module).values()]
        if sum(x is layer for x in trees.flatten(held, lambda x: isinstance(x, nnx.Module))[0]) > 1:
            raise NotImplementedError(
                f"{'.'.join(place)} can't be replaced, since the Flax module holds that layer under another name "
                "too. Give each name a layer of its own there."
            )

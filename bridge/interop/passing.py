"""The class of a compiled module that passes for its model: a subclass of the model's, made for that one object."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from typing import Any

import torch

from flaxbridge.base.compat import torch_modules

# A decoding loop would have each new length compiled, and a graph module rewrites its own class.
_THE_MODELS_OWN = ("generate", "recompile")
# Lightning never calls the module itself, and these may call its children directly.
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def _with_children_compiled(fn: Any, link: Any) -> Any:
    """`fn` runs as Python, and the large modules that it calls run compiled."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(_with_children_compiled(fn.__func__, link), fn.__self__)
    if getattr(getattr(fn, "__code__", None), "co_filename", None) == __file__:
        return fn

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with link.calls.children.compiled():
            return fn(*args, **kwargs)

    return call


class _Entry:
    """The compiled `forward`, with the model's signature.

    What is assigned to it goes around the program, or calls the children itself, as TRL's loss does.
    """

    def __init__(self, name: str, original: Any) -> None:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._flaxbridge_compiled.calls(name, *args, **kwargs)

        self.name = name
        self.function = functools.wraps(original)(call) if inspect.isfunction(original) else call

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self.function
        link = module._flaxbridge_compiled
        if self.name in link.assigned:
            return _with_children_compiled(link.assigned[self.name], link)
        return types.MethodType(self.function, module)

    def __set__(self, module: Any, value: Any) -> None:
        module._flaxbridge_compiled.assigned[self.name] = value

    def __delete__(self, module: Any) -> None:
        del module._flaxbridge_compiled.assigned[self.name]


def compile_method(module: Any, name: str) -> None:
    original = inspect.getattr_static(module._flaxbridge_compiled.model, name, None)
    setattr(type(module), name, _Entry(name, original))


def leave_to_model(module: Any, name: str, default: Any = None) -> None:
    """Makes `module.name` the model's, bound to the model if it is a method. `default` replaces that of its class."""
    model = module._flaxbridge_compiled.model

    def get(_: Any) -> Any:
        return getattr(model, name) if default is None or name in vars(model) else default

    setattr(type(module), name, property(get, lambda _, x: setattr(model, name, x)))


def _members(model: torch.nn.Module) -> dict[str, Any]:
    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if vars(self) is not vars(model):  # `type(self)(...)`, as in a classmethod, makes a plain model.
            vars(object)["__class__"].__set__(self, type(model))
            self.__init__(*args, **kwargs)

    def look_up(self: Any, name: str) -> Any:
        return model if name == "_model" and not hasattr(model, name) else getattr(model, name)

    def assign(self: Any, name: str, value: Any) -> None:
        if name in ("params", "buffers") and name not in vars(type(self)):
            self._assign_state(value)
        elif name in vars(type(self)):
            object.__setattr__(self, name, value)
        else:
            setattr(model, name, value)

    def delete(self: Any, name: str) -> None:
        object.__delattr__(self, name) if name in vars(type(self)) else delattr(model, name)

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        link = self._flaxbridge_compiled
        return link.maker, (model, link.options), (link.methods, link.assigned)

    def restore(self: Any, state: Any) -> None:
        for name in state[0]:
            self.make_jitted(name)
        self._flaxbridge_compiled.assigned.update(state[1])

    def duplicate(self: Any, memo: dict[int, Any] | None = None) -> Any:
        make, arguments, state = reduce(self, None)
        if memo is None:
            restore(twin := make(copy.copy(model), arguments[1]), state)
            return twin
        twin = make(*copy.deepcopy(arguments, memo))
        restore(twin := memo.setdefault(id(self), twin), copy.deepcopy(state, memo))
        return twin

    # The last three are what a `JittableModule` has as a wrapper.
    taken = "__module__", "__qualname__", "__doc__", "state_dict", "_load_from_state_dict", "__getstate__"
    return {name: getattr(type(model), name) for name in taken} | {
        "__new__": lambda cls, *args, **kwargs: object.__new__(cls),
        "__init__": construct,
        "__del__": lambda _: None,
        "__getattr__": look_up,
        "__setattr__": assign,
        "__delattr__": delete,
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        "__copy__": duplicate,
        "__deepcopy__": duplicate,
        # Parametrizations and lazy modules change a module's class, and hooks look their module up in tables.
        "__class__": property(lambda _: type(model), lambda _, new: setattr(model, "__class__", new)),
        "__hash__": lambda _: hash(model),
        "__eq__": lambda self, other: other is self or other is model,
    }


def is_instance(module: Any) -> bool:
    return isinstance(vars(type(module)).get("_flaxbridge_compiled"), property)


def instance(kind: type, link: Any, namespace: dict[str, Any]) -> Any:
    """An instance of `kind` and of the class of `link.model`, whose `__dict__` is `namespace`."""
    model_class = type(link.model)
    members = _members(link.model) | {"_flaxbridge_compiled": property(lambda _: link)}
    bases = (model_class,) if issubclass(model_class, kind) else (kind, model_class)
    module: Any = object.__new__(
        types.new_class(model_class.__name__, bases, {}, lambda body: body.update(members))
    )
    object.__setattr__(module, "__dict__", namespace)
    compile_method(module, "forward")
    if getattr(model_class, "forward", None) is torch.nn.Module.forward and "forward" not in namespace:
        compile_method(module, "__call__")
    if namespace.get(torch_modules.COMPILED_CALL):
        setattr(type(module), torch_modules.COMPILED_CALL, property(lambda _: None))
    for name in _STEPS:
        if (
            inspect.isfunction(step := inspect.getattr_static(link.model, name, None))
            and name not in namespace
        ):
            setattr(type(module), name, _with_children_compiled(step, link))
    for name in _THE_MODELS_OWN:
        if hasattr(model_class, name):
            leave_to_model(module, name)
    return module

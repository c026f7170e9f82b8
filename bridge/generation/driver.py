"""A stand-in for a model, whose `generate` is the model's own but for the decoding loop or its forward passes."""

from __future__ import annotations

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from flaxbridge.base import errors
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch.state import namespaces
from flaxbridge.generation import cache as caching
from flaxbridge.generation import loop, stepping
from flaxbridge.interop.jittable import unwrapped


@dataclasses.dataclass
class Request:
    """One call of `generate`."""

    home: torch.device
    """Where the loop keeps its tensors. On the "jax" device, each new length of them would be compiled."""
    may_loop: bool
    """Whether the options leave it open to decode on the device."""
    is_strict: bool
    steps: stepping.Steps | None = None
    is_served: bool = False

    def refuse(self, what: str) -> None:
        if self.is_strict:
            raise NotImplementedError(
                f"flaxbridge.generate can't compile {what}. Do without it, or use model.generate, which also "
                'works on the "jax" device.'
            )
        self.warn(f"it can't compile {what}")

    def warn(self, reason: str) -> None:
        self.is_served = True
        warnings.warn(errors.NotTraced(f"generate runs in plain torch, because {reason}."), stacklevel=2)


class _Driver:
    """Mixed into a model's own class. Its methods replace the ones of that name in transformers."""

    _flaxbridge: tuple[Any, Request]

    def __init_subclass__(cls) -> None:
        """Keeps transformers from taking the new class for a new model."""

    @property
    def device(self) -> torch.device:
        return self._flaxbridge[1].home

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, request = self._flaxbridge
        if request.steps is not None and len(args) < 2:
            return request.steps(dict(zip([model.main_input_name], args, strict=False)) | kwargs)
        return model(*args, **kwargs) if args else stepping.whole(model, model, kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self._flaxbridge[0]
        encoder = model.get_encoder(*args, **kwargs)
        return _like(encoder, _Encoder, model, encoder)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if all(model_kwargs.get(name) is None for name in caching.NAMES):
            generation_config.cache_implementation = None  # Any cache gets a fixed size here.
        return super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    def _sample(self, input_ids: Any, **options: Any) -> Any:
        model, request = self._flaxbridge
        is_usual = request.may_loop and type(model)._sample is GenerationMixin._sample
        if is_usual and (tokens := loop.run(model, request.is_strict, input_ids, **options)) is not None:
            request.is_served = True
            return tokens
        return self._stepping(super()._sample, input_ids, options)  # type: ignore[misc]

    def _beam_search(self, input_ids: Any, **options: Any) -> Any:
        return self._stepping(super()._beam_search, input_ids, options)  # type: ignore[misc]

    def _stepping(self, method: Callable[..., Any], input_ids: Any, options: dict[str, Any]) -> Any:
        (model, request), config = self._flaxbridge, options["generation_config"]
        if config.output_attentions:
            request.refuse("output_attentions")
        elif not config.use_cache:
            request.refuse("this call with use_cache=False, where each token has a new length")
        elif caching.is_switched_off(model):
            request.refuse("gradient checkpointing, which switches the cache off until model.eval()")
        else:
            request.is_served = True
            request.steps = stepping.Steps(
                model, config.max_length - input_ids.shape[1], request.refuse, request.warn
            )
        try:
            return method(input_ids, **options)
        finally:
            if request.steps is not None:
                request.steps.release()
            request.steps = None


class _Encoder:
    _flaxbridge: tuple[Any, Any]

    def __init_subclass__(cls) -> None:
        """As for `_Driver`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, encoder = self._flaxbridge
        return encoder(*args, **kwargs) if args else stepping.whole(model, encoder, kwargs)


@functools.cache
def _class(mixin: type, kind: type) -> type:
    members = {"__slots__": ("_flaxbridge",), "__module__": kind.__module__}
    return types.new_class(kind.__name__, (mixin, kind), {}, lambda body: body.update(members))


def _like(module: Any, mixin: type | None, *link: Any) -> Any:
    """An object that shares all the module's attributes."""
    made: Any = object.__new__(type(module) if mixin is None else _class(mixin, module.__class__))
    object.__setattr__(made, "__dict__", namespaces.shared_namespace(module))
    if mixin is not None:
        object.__setattr__(made, "_flaxbridge", link)
    return made


def stand_in(module: Any, request: Request) -> Any:
    """Adapters and some multimodal models leave `generate` to a model inside them, which gets a stand-in too."""
    module = unwrapped(module)
    children = torch_modules.child_slots(module)
    changed = {
        name: new for name, x in children.items() if x is not None and (new := stand_in(x, request)) is not x
    }
    generates = isinstance(module, GenerationMixin)
    if not (changed or generates):
        return module
    made = _like(module, _Driver if generates else None, module, request)
    if changed:
        own = {key: value | changed if value is children else value for key, value in vars(module).items()}
        object.__setattr__(made, "__dict__", own)
    return made

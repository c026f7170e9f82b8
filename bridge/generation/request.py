"""`generate`: checks the call, and hands it to the model's own `generate` with a stand-in for the model."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from flaxbridge.base import errors, trees, versions
from flaxbridge.base.compat import torch_modules
from flaxbridge.interop.jittable import unwrapped
from flaxbridge.program import trace
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

# Each of these runs a decoding loop that has no steps of one token, or that is not transformers' own.
_OTHER_LOOPS = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "custom_generate"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
)
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")


def generate(
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    """`model.generate`, compiled.

    The model is a Hugging Face model on the CPU, on CUDA or on "jax", and its weights are read where they are. Greedy
    or sampled decoding of a text is one program, with the whole loop on the device. For beam search, streamers,
    images and all the rest, transformers' own loop runs one compiled step for each token.

    Args:
        input_ids, attention_mask: (batch, length). The first may also be a speech or vision model's main input.
        options: those of `model.generate`. One that can't be compiled raises `NotImplementedError`.

    Returns:
        What `model.generate` returns, with the tokens on the device of the inputs.

    Example:
        tokens = generate(model, **tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=20)
    """
    model = unwrapped(model)
    if not is_served(model):
        raise TypeError(
            "flaxbridge.generate takes a Hugging Face model that has generate(), as from AutoModelForCausalLM "
            f"or AutoModelForSeq2SeqLM, not {type(model).__name__}."
        )
    versions.require("transformers")
    if context.tracing():
        raise RuntimeError("flaxbridge.generate compiles by itself. Call it outside compiled functions.")
    if attention_mask is not None:
        options["attention_mask"] = attention_mask
    if input_ids is None:
        return run(model, (), options, is_strict=True)
    if model.main_input_name != "input_ids" and trees.is_tensor(input_ids) and input_ids.is_floating_point():
        return run(model, (input_ids,), options, is_strict=True)
    _check_prompt(input_ids, options)
    return run(model, (), {"input_ids": input_ids, **options}, is_strict=True)


def is_served(model: Any) -> bool:
    """Whether the model's `generate` is transformers', or leads there. It imports nothing."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    return (
        isinstance(model, torch.nn.Module)
        and hasattr(model, "generate")
        and any(isinstance(module, mixin) for module in model.modules())
    )


def compiled_method(model: Any) -> Callable[..., Any]:
    """The `generate` of `compile(model)`."""

    @functools.wraps(type(model).generate)
    def method(model: Any, /, *args: Any, **options: Any) -> Any:
        if context.tracing():
            return type(model).generate(model, *args, **options)
        if obstacle := _not_for_a_program(model):
            warnings.warn(
                errors.NotTraced(f"generate runs in plain torch, because {obstacle}."), stacklevel=2
            )
            return type(model).generate(model, *args, **options)
        return run(model, args, options, is_strict=False)

    return types.MethodType(method, model)


def run(model: Any, args: tuple[Any, ...], options: dict[str, Any], *, is_strict: bool) -> Any:
    """Unless `is_strict`, what can't be compiled runs in plain torch with a warning."""
    from flaxbridge.generation import cache, driver

    weight = next(model.parameters())
    home = torch.device("cpu") if isinstance(weight, Tensor) else weight.device
    # With `adapter_names`, PEFT picks rows of the batch by their numbers.
    may_loop = all(options.get(name) is None for name in (*cache.NAMES, "adapter_names", "logits_to_keep"))
    request = driver.Request(home, may_loop, is_strict)
    # What is assigned to a compiled model's `generate` may call the one that it has replaced.
    method = (lambda x: x.generate) if is_strict else (lambda x: types.MethodType(type(x).generate, x))
    if obstacle := _unserved_option(model, options):
        request.refuse(obstacle)
        return method(model)(*args, **options)

    def at_home(x: Any) -> Any:
        return x.to(home) if trees.is_tensor(x) else x

    stand_in = driver.stand_in(model, request)
    result = method(stand_in)(*map(at_home, args), **{name: at_home(x) for name, x in options.items()})
    if not request.is_served:
        request.warn(f"{type(model).__name__}.generate does not use the decoding loops of transformers")
    given = next(filter(trees.is_tensor, (*args, *options.values())), weight)

    def as_given(x: Any) -> Any:
        if not trees.is_tensor(x):
            return tuple(map(as_given, x)) if type(x) is tuple else x
        return context.environment.to_xla(x) if isinstance(given, Tensor) else x.to(given.device)

    for name in list(result) if isinstance(result, dict) else ():
        result[name] = as_given(result[name])
    return as_given(result)


def _unserved_option(model: Any, options: dict[str, Any]) -> str | None:
    configs = options.get("generation_config"), getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        stored = (value for config in configs if (value := getattr(config, name, None)) is not None)
        return options.get(name, next(stored, None))

    if name := next(filter(setting, _OTHER_LOOPS), None):
        return name
    if setting("cache_implementation") not in _PLAIN_CACHES:
        return f"cache_implementation={setting('cache_implementation')!r}"
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return f"attn_implementation={attention!r}" if "flash" in str(attention) else None


def _not_for_a_program(model: Any) -> str | None:
    try:
        versions.require("transformers")
    except ImportError as error:
        return str(error).partition(". Run")[0]
    for name, module in model.named_modules():
        for hook in (hook for hooks in torch_modules.hook_slots(module)[:2] for hook in hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                return f"the hook on {name or 'the model'} would not run just once for each token"
    weights = list(model.parameters())
    if kind := next(filter(None, map(trace.foreign_kind, weights)), None):
        return f"a weight is {kind}"
    devices = {weight.device for weight in weights}
    if len(devices) > 1 or any(x.type not in ("cpu", "cuda") for x in devices):
        return f"the weights are on {' and '.join(sorted(map(str, devices)))}"
    return None


def _check_prompt(input_ids: Any, options: dict[str, Any]) -> None:
    from flaxbridge.generation import cache

    if not trees.is_tensor(input_ids) or input_ids.dtype not in (torch.int32, torch.int64):
        found = input_ids.dtype if trees.is_tensor(input_ids) else type(input_ids).__name__
        raise TypeError(f'input_ids must be a tensor of integers, as return_tensors="pt" gives, not {found}.')
    if input_ids.dim() < 2 or not (input_ids.numel() or options.get("inputs_embeds") is not None):
        raise ValueError(f"input_ids must be (batch, length) and not empty, got {tuple(input_ids.shape)}.")
    mask, shape = options.get("attention_mask"), tuple(input_ids.shape[:2])
    covers_more = any(options.get(name) is not None for name in (*cache.NAMES, "inputs_embeds"))
    if mask is not None and not (trees.is_tensor(mask) and (covers_more or mask.shape == shape)):
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {shape}.")

"""How torch code runs on JAX arrays: the tensor, the dispatcher and the environment."""

from flaxbridge.runtime import calls, dispatch, environment, functions
from flaxbridge.runtime.context import Context
from flaxbridge.runtime.tensor import Tensor

Context.default_environment = environment.Environment()
Tensor._run_function = functions.run_function
Tensor._run_operator = dispatch.run_operator
Tensor._call_jax = calls.call_jax

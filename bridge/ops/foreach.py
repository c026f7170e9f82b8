"""The `_foreach_*` operators, as loops over the single ones: what torch itself does off CUDA."""

from flaxbridge import compat_torch
from flaxbridge.ops.table import aten, use_torch_composition

for _name in compat_torch.aten_names():
    if _name.startswith("_foreach_"):
        _overloads = compat_torch.overloads(getattr(aten, _name))
        use_torch_composition(*filter(compat_torch.has_explicit_composition, _overloads))

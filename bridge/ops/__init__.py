"""ATen operators lowered to JAX, one file a family. Importing the package fills `table.TABLE`."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

#!/usr/bin/env bash
# Installs flaxbridge in a fresh environment outside the checkout, then runs and type-checks the README's examples.
# Usage: tests/installed.sh PYTHON REQUIREMENT...   where one requirement is a wheel or a git URL of flaxbridge.
set -euo pipefail
readme="$(cd "$(dirname "$0")/.." && pwd)/README.md"
place="$(mktemp -d)"
trap 'rm -rf "$place"' EXIT

"$1" -m venv "$place/env"
"$place/env/bin/pip" install -q --no-compile mypy "${@:2}"
cd "$place"
unset PYTHONPATH MYPYPATH
awk '/^```/ { inside = ($0 == "```python"); n += inside; next } inside { print >("readme_" n ".py") }' "$readme"
for example in readme_*.py; do env/bin/python "$example"; done
env/bin/flaxbridge doctor

# The ignored error must occur, which it does only if mypy reads the package's annotations.
cat >misuse.py <<'END'
import flaxbridge as fb
from flaxbridge import checkpoint, kernels, nn

fb.save_checkpoint({}, "run", step="one")  # type: ignore[arg-type]
checkpoint.port_to_flax()  # type: ignore[call-arg]
kernels.attention()  # type: ignore[call-arg]
nn.FlaxNNModule()  # type: ignore[call-arg]
END
printf '[mypy]\n[mypy-optax.*]\nignore_missing_imports = true\n' >mypy.ini  # optax has no py.typed.
env/bin/mypy --warn-unused-ignores readme_*.py misuse.py

"""`python -m flaxbridge`."""

import sys

from flaxbridge.cli import main

if __name__ == "__main__":
    sys.exit(main())

import itertools

import pytest

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint


@pytest.fixture
def round_trip(tmp_path):
    """Saves a state as the next step of `tmp_path` and loads it with the given options."""
    steps = itertools.count()

    def run(state, **options):
        save_checkpoint(state, tmp_path, next(steps))
        return load_checkpoint(tmp_path, **options)

    return run

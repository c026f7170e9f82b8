import itertools

import pytest
import torch

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint


@pytest.fixture
def round_trip(tmp_path):
    """Saves a state as the next step of `tmp_path` and loads it with the given options."""
    steps = itertools.count()

    def run(state, **options):
        save_checkpoint(state, tmp_path, next(steps))
        return load_checkpoint(tmp_path, **options)

    return run


@pytest.fixture
def tied_model():
    """Two layers in series that share a weight of 3."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, 3.0)
    return model

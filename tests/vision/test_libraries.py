"""timm's and torchvision's models in training mode follow plain torch, and really run compiled."""

import pytest
from torchvision.models import detection

from tests.test_libraries import follows_torch


def test_timm():
    programs = follows_torch("vision.py", "classifier_losses")
    assert (len(programs), len(set(programs))) == (3, 1)


@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.RetinaNet])
def test_a_detector(kind):
    programs = follows_torch("vision.py", "detector_losses", kind=kind)
    backbones = [x for x in programs if "convolution" in str(x.staged.jaxpr) and x.writes]
    assert len(backbones) == 3

"""Architectures of timm and torchvision, as small as they can be made."""

import functools

import timm
import torch
from torch import nn
from torchvision import models, ops
from torchvision.models import detection, segmentation

from tests.models.catalogue import Case

WIDTH, CLASSES = 8, 3
ONE_BLOCK = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}


def _classifier(library, build, *shape):
    return Case(f"vision ({library})", build, lambda: {"x": torch.randn(shape or (4, 3, 32, 32))})


def _timm(name, **options):
    """By the name of a class, or of a registered model."""
    kind = getattr(timm.models, name) if name[0].isupper() else functools.partial(timm.create_model, name)
    return name, _classifier("timm", functools.partial(kind, num_classes=CLASSES, **options))


def _torchvision(kind, *args, shape=(), **options):
    build = functools.partial(kind, *args, num_classes=CLASSES, **options)
    return kind.__name__, _classifier("torchvision", build, *shape)


def _stage(channels):
    return ops.Conv2dNormActivation(channels, WIDTH, stride=2)


def _features():
    return models._utils.IntermediateLayerGetter(
        nn.Sequential(_stage(3), _stage(WIDTH)), {"0": "low", "1": "high"}
    )


def _backbone():
    stages = nn.Sequential(_stage(3), _stage(WIDTH), _stage(WIDTH))
    return detection.backbone_utils.BackboneWithFPN(stages, {"2": "0"}, [WIDTH], 32)


def _anchors(ratios=(0.5, 1.0)):
    return detection.anchor_utils.AnchorGenerator(((12,), (24,)), (ratios,) * 2)


def _target(count):
    corners = torch.rand(count, 2) * 12
    boxes = torch.cat([corners, corners + 10 + torch.rand(count, 2) * 8], 1)
    masks = torch.randint(2, (count, 32, 32), dtype=torch.uint8)
    return {"boxes": boxes, "labels": torch.randint(1, CLASSES, (count,)), "masks": masks}


def _scenes():
    return {"images": [torch.rand(3, 32, 32), torch.rand(3, 32, 24)], "targets": [_target(2), _target(1)]}


def _detector(kind, options):
    return kind.__name__, Case("detection", lambda: kind(_backbone(), **options()), _scenes)


def _one_stage(**options):
    return {"num_classes": CLASSES, "min_size": 32, "max_size": 32, "score_thresh": 0.0} | options


def _two_stages():
    """So few proposals that the samplers, which draw at random, take all of them."""
    return {
        "min_size": 32,
        "max_size": 32,
        "rpn_anchor_generator": _anchors(),
        "rpn_post_nms_top_n_train": 4,
        "rpn_post_nms_top_n_test": 4,
        "box_roi_pool": ops.MultiScaleRoIAlign(["0"], 2, 2),
        "box_head": detection.faster_rcnn.TwoMLPHead(32 * 4, WIDTH),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(WIDTH, CLASSES),
    }


def _with_masks():
    return _two_stages() | {
        "mask_roi_pool": ops.MultiScaleRoIAlign(["0"], 2, 2),
        "mask_head": detection.mask_rcnn.MaskRCNNHeads(32, [WIDTH], 1),
        "mask_predictor": detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
    }


def _ssd():
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.4, 0.7])
    return detection.ssd.SSD(nn.Sequential(_stage(3), _stage(WIDTH)), anchors, (32, 32), CLASSES)


def _segmenter(build, argument):
    return Case("segmentation", build, lambda: {argument: torch.randn(4, 3, 16, 16)})


def _deeplab():
    backbone = models._utils.IntermediateLayerGetter(nn.Sequential(_stage(3)), {"0": "out"})
    return segmentation.DeepLabV3(backbone, segmentation.deeplabv3.DeepLabHead(WIDTH, CLASSES, (2,)))


VISION = dict(
    [
        _timm("test_efficientnet"),
        _timm("test_nfnet"),
        _timm("test_mambaout"),
        _timm("eva02_tiny_patch14_224", **ONE_BLOCK),
        _timm("xcit_nano_12_p8_224", **ONE_BLOCK, cls_attn_layers=1),
        _timm("cait_xxs24_224", **ONE_BLOCK, depth_token_only=1),
        _timm(
            "swinv2_tiny_window8_256", img_size=32, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4
        ),
        _timm("MetaFormer", depths=(1, 1), dims=(8, 16)),
        _timm("FocalNet", embed_dim=8, depths=(1,)),
        _timm(
            "VOLO",
            img_size=32,
            layers=(1, 1),
            embed_dims=(8, 16),
            num_heads=(2, 2),
            stem_hidden_dim=8,
            outlook_attention=(True, False),
            post_layers=("ca",),
            use_aux_head=False,
        ),
        _torchvision(
            models.MobileNetV2, width_mult=0.25, inverted_residual_setting=[[1, 16, 1, 1], [2, 24, 2, 2]]
        ),
        _torchvision(models.ShuffleNetV2, [1, 2, 1], [8] * 5, shape=(4, 3, 64, 64)),
        _torchvision(models.DenseNet, 4, (2, 1), 8),
        _torchvision(models.MaxVit, (32, 32), 8, 4, [8], [1], 4, 0.0),
        ("DeepLabV3", _segmenter(_deeplab, "x")),
        (
            "LRASPP",
            _segmenter(lambda: segmentation.LRASPP(_features(), WIDTH, WIDTH, CLASSES, WIDTH), "input"),
        ),
        _detector(detection.FasterRCNN, _two_stages),
        _detector(detection.MaskRCNN, _with_masks),
        _detector(detection.RetinaNet, lambda: _one_stage(anchor_generator=_anchors())),
        _detector(detection.FCOS, lambda: _one_stage(anchor_generator=_anchors((1.0,)))),
        ("SSD", Case("detection", _ssd, _scenes)),
    ]
)

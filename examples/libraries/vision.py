"""A timm classifier and torchvision's detectors, compiled, in training mode."""

import timm
import torch
import torch.nn.functional as F
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import flaxbridge as fb


def train(model, loss_of):
    optimizer, found = torch.optim.SGD(model.parameters(), 1e-4), []
    for step in range(3):
        loss = loss_of(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def classifier_losses(compile=fb.compile):
    torch.manual_seed(0)
    model = compile(timm.create_model("test_efficientnet", num_classes=3))
    images, labels = torch.rand(4, 3, 64, 64), torch.tensor([0, 1, 2, 0])
    return train(model, lambda step: F.cross_entropy(model(images), labels))


def detector_losses(compile=fb.compile, kind=detection.FasterRCNN):
    """The number of boxes follows the data, so the heads' own code runs as Python around the compiled parts."""
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    # Every anchor is sampled, so that no random choice tells two runs apart.
    model = compile(kind(backbone, num_classes=3, min_size=64, max_size=64, rpn_batch_size_per_image=4096))
    images, boxes = (
        list(torch.rand(2, 3, 64, 64)),
        torch.tensor([[4.0, 4, 40, 40], [20, 10, 60, 50], [0, 30, 30, 60]]),
    )

    def loss_of(step):
        targets = [{"boxes": boxes[:n], "labels": torch.tensor([1, 2, 1])[:n]} for n in (step + 1, 2)]
        return sum(model(images, targets).values())

    return train(model, loss_of)


if __name__ == "__main__":
    print(classifier_losses(), detector_losses())

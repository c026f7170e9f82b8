"""A diffusers U-Net, compiled: a few training steps, and then a pipeline that samples from it."""

import diffusers
import torch
import torch.nn.functional as F

import flaxbridge as fb


def losses_and_images(compile=fb.compile):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    unet, scheduler, losses = compile(unet), diffusers.DDIMScheduler(), []
    optimizer, images = torch.optim.SGD(unet.parameters(), 0.05), torch.rand(2, 3, 8, 8)
    for _ in range(4):
        noise, times = torch.randn_like(images), torch.randint(1000, (2,))
        loss = F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    pipeline = diffusers.DDIMPipeline(unet.eval(), scheduler)
    return losses, pipeline(
        2, torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np"
    ).images


if __name__ == "__main__":
    print(losses_and_images()[0])

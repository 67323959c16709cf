"""Makes an image with a small Stable Diffusion, compiled as diffusers' manual advises."""

import diffusers
import torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False
unet = diffusers.UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(16, 32),
    layers_per_block=1,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
    norm_num_groups=4,
)
vae = diffusers.AutoencoderKL(
    block_out_channels=(8, 16),
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
    norm_num_groups=4,
)
pipeline = diffusers.StableDiffusionPipeline(
    vae=vae.eval(),
    unet=unet.eval(),
    scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    text_encoder=None,
    tokenizer=None,
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).to(device)
pipeline.unet.to(memory_format=torch.channels_last)
pipeline.unet = torch.compile(pipeline.unet, mode="max-autotune", fullgraph=True)
pipeline.vae.decode = torch.compile(pipeline.vae.decode, mode="max-autotune", fullgraph=True)
wanted, unwanted = torch.randn(2, 1, 6, 16).to(device)
result = pipeline(
    prompt_embeds=wanted,
    negative_prompt_embeds=unwanted,
    num_inference_steps=3,
    generator=torch.Generator().manual_seed(0),
    output_type="pt",
).images

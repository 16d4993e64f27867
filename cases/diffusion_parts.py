"""The models and data of latent_diffusion.py: real classes at a tiny size, with no download."""

import string

import fashion_mnist
import options
import requirements
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, pad
from torch.utils.data import TensorDataset

if problem := requirements.missing("diffusers", "transformers", "tensorboard"):
    options.refuse(problem)

from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

WIDTH, TOKENS = 16, 12
# With no merges, CLIP's tokenizer spells a caption out.
LETTERS = [letter + end for letter in string.ascii_lowercase + "-" for end in ("", "</w>")]
VOCABULARY = ["<|startoftext|>", "<|endoftext|>", *LETTERS]


class Autoencoder(nn.Module):
    """AutoencoderKL behind one forward: DDP and autocast wrap `forward`, not `encode`."""

    def __init__(self) -> None:
        super().__init__()
        self.kl = AutoencoderKL(
            in_channels=1,
            out_channels=1,
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(8, WIDTH, WIDTH),
            norm_num_groups=2,
            sample_size=32,
            scaling_factor=1.0,
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The latents, the reconstruction loss, and the KL divergence for each latent value."""
        posterior = self.kl.encode(images).latent_dist
        latents = posterior.sample()
        reconstruction = mse_loss(self.kl.decode(latents).sample.float(), images)
        divergence = posterior.kl().float().mean() / latents[0].numel()
        return latents * self.kl.config.scaling_factor, reconstruction, divergence


def build_unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(WIDTH, 2 * WIDTH),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )


def build_text_encoder() -> CLIPTextModel:
    config = CLIPTextConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=TOKENS,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return CLIPTextModel(config)


def captioned(pixels: bytes, labels: bytes) -> TensorDataset:
    """Images in [-1, 1], padded to 32x32, each with its class name as token ids."""
    tokenizer = CLIPTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
    captions = tokenizer(
        [*fashion_mnist.CLASSES], padding="max_length", max_length=TOKENS, return_tensors="pt"
    ).input_ids
    if max(labels) >= len(captions):
        options.refuse(f"the data holds label {max(labels)}; Fashion-MNIST's are 0 to 9")
    side = fashion_mnist.SIDE
    images = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(-1, 1, side, side)
    return TensorDataset(pad(images, (2, 2, 2, 2)) / 127.5 - 1, captions[[*labels]])

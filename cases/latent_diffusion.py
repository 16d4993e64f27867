"""Trains a VAE and a text-conditioned UNet together, and measures which loss trains the encoder."""

import sys

import options
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from checkpoints import Checkpoints
from claims import Report
from diffusion_evidence import describe_training, describe_wiring, weights
from diffusion_parts import Autoencoder, build_text_encoder, build_unet, captioned
from fixture import Fixture
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Subset

# isort: split
# After diffusion_parts, which gives the install command if diffusers is missing.
from diffusers import DDPMScheduler
from diffusers.optimization import get_cosine_schedule_with_warmup

KL_WEIGHT, MAX_NORM, SAVE_EVERY = 0.1, 1.0, 4

flags = [*options.DIFFUSION, "--steps", "--batch-size", "--data", "--out"]
run = Fixture(__doc__, flags, steps=10, batch_size=4)
args, folder = run.args, run.args.out / "latent-diffusion"
if args.batch_size % run.ranks:
    options.refuse(f"--batch-size {args.batch_size} does not divide by {run.ranks} ranks")
accelerator = Accelerator(
    cpu=run.device.type == "cpu",  # or CPU ranks would silently train as unsynchronised copies
    mixed_precision=args.mixed_precision,
    gradient_accumulation_steps=args.accumulate,
    # The ranks share each batch out, so a schedule advances once a step and not once a rank.
    dataloader_config=DataLoaderConfiguration(split_batches=True),
    log_with="tensorboard",
    project_dir=folder,
)
torch.set_num_threads(1)  # these tensors are tiny: threads would spend their time waiting
report = Report()
dataset = captioned(run.pixels, run.labels)
vae, unet = Autoencoder().to(run.device), build_unet().to(run.device)
text_encoder = build_text_encoder().to(run.device).requires_grad_(False).eval()
noising = DDPMScheduler()
alphas = noising.alphas_cumprod.to(run.device)


def losses(images: Tensor, captions: Tensor, detach: bool) -> dict[str, Tensor]:
    latents, reconstruction, kl = vae(images)
    if detach:
        latents = latents.detach()
    noise = torch.randn_like(latents)
    timesteps = torch.randint(len(noising), (len(latents),), device=latents.device)
    noisy = noising.add_noise(latents, noise, timesteps)
    predicted = unet(noisy, timesteps, text_encoder(captions).last_hidden_state).sample
    errors = mse_loss(predicted, noise, reduction="none").mean((1, 2, 3))
    if args.snr_gamma:  # min-SNR: nearly clean latents count for less
        snr = alphas[timesteps] / (1 - alphas[timesteps])
        errors = errors * snr.clamp(max=args.snr_gamma) / snr
    return {"diffusion": errors.mean(), "vae": reconstruction + KL_WEIGHT * kl}


# Before `prepare`: DDP expects a real backward after each forward pass.
sample = [tensor.to(run.device) for tensor in dataset[: args.batch_size]]
describe_wiring(report, lambda detach: losses(*sample, detach), vae.kl, unet)
models = {"vae": vae, "unet": unet, "text encoder": text_encoder}
initial = weights(models)

parameters = [*vae.parameters(), *unet.parameters()]
groups = [parameters] if args.optimizers == 1 else [vae.parameters(), unet.parameters()]
optimizers = [torch.optim.AdamW(group, lr=2e-3) for group in groups]
schedules = [get_cosine_schedule_with_warmup(o, args.steps // 5, args.steps) for o in optimizers]
vae, unet = accelerator.prepare(vae, unet)
optimizers = [accelerator.prepare(optimizer) for optimizer in optimizers]
schedules = [accelerator.prepare(schedule) for schedule in schedules]
set_seed(1, device_specific=True)  # each rank draws its own noise

fixed = ["--steps", "--batch-size", "--accumulate", "--optimizers", "--latents", "--snr-gamma"]
settings = {flag: getattr(args, options.destination(flag)) for flag in fixed}
checkpoints = Checkpoints(accelerator, folder / "checkpoints", settings | {"ranks": run.ranks})
if args.resume:
    step = checkpoints.resume()
else:
    step = 0
    checkpoints.clear()
last = min(args.stop_after or args.steps, args.steps)
if step >= last:
    options.refuse(f"the latest checkpoint is at step {step}, so nothing is left to train")
# purge_step hides what an earlier run logged from here on.
accelerator.init_trackers("tensorboard", init_kwargs={"tensorboard": {"purge_step": step + 1}})

images_a_step = args.batch_size * args.accumulate
rows = [row % len(dataset) for row in range(step * images_a_step, last * images_a_step)]
# A generator of its own, or the loader would draw from the random state just restored.
loader = DataLoader(Subset(dataset, rows), args.batch_size, generator=torch.Generator())
history, window = {}, []
for images, captions in accelerator.prepare(loader):
    with accelerator.accumulate(vae, unet):  # both, or the other one syncs on every batch
        terms = losses(images, captions, detach=args.latents == "detached")
        loss = terms["diffusion"] + terms["vae"]
        accelerator.backward(loss)
        if accelerator.sync_gradients:  # only now is the gradient whole
            norm = accelerator.clip_grad_norm_(parameters, MAX_NORM)
            clipped = torch.nn.utils.get_total_norm([p.grad for p in parameters])
        rate = schedules[0].get_last_lr()[0]
        for optimizer in optimizers:
            optimizer.step()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            schedule.step()
            optimizer.zero_grad()
    window.append(torch.stack([loss, *terms.values()]).detach())
    if accelerator.sync_gradients:
        step += 1
        means = accelerator.gather(torch.stack(window)).mean(0).tolist()
        window.clear()
        history[step] = dict(zip(["loss", "loss/diffusion", "loss/vae"], means, strict=True))
        history[step] |= {"lr": rate, "norm": float(norm), "norm/clipped": float(clipped)}
        accelerator.log(history[step], step=step)
        if step % SAVE_EVERY == 0 or step == last:
            checkpoints.save(step)

describe_training(report, args, accelerator, history, models, initial, optimizers, MAX_NORM)
report.facts["wrappers"] = {"vae": type(vae).__name__, "unet": type(unet).__name__}
report.files = {"checkpoints": str(checkpoints.folder), "TensorBoard": str(folder / "tensorboard")}
accelerator.end_training()
sys.exit(report.show() if accelerator.is_main_process else 0)

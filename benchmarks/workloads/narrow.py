"""Models of many small operations. Their time goes to the host, as it does on a fast GPU."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from workloads.base import Workload, counting_tokens, training, workload

VOCABULARY = 200
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


@workload
def lora(layers: int = 8) -> Workload:
    """A stock Llama with LoRA on every linear layer. The length varies."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **SIZES))
    model = get_peft_model(llama, LoraConfig(r=4, target_modules="all-linear"))

    def loss() -> Tensor:
        tokens = counting_tokens(2, VOCABULARY)
        return model(input_ids=tokens, labels=tokens).loss

    return training(model, loss, clip=True)


@workload
def bert() -> Workload:
    """A stock masked BERT, with checkpointing, padding to varying lengths and an evaluation."""
    from transformers import BertConfig, BertForMaskedLM

    padding, mask_token = 0, 1
    model = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY + 2, num_hidden_layers=2, **SIZES))
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss() -> Tensor:
        tokens = counting_tokens(4, VOCABULARY) + 2
        positions = torch.arange(tokens.shape[1])
        real = positions < torch.randint(8, tokens.shape[1] + 1, (4, 1))
        masked = real & (positions % 4 == torch.randint(4, (4, 1)))
        inputs = tokens.masked_fill(masked, mask_token).masked_fill(~real, padding)
        labels = tokens.masked_fill(~masked, -100)
        return model(input_ids=inputs, attention_mask=real, labels=labels).loss

    return training(model, loss, clip=True, evaluate=True)


def noisy_images(classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A batch and its labels, from one image for each class."""
    labels = torch.randint(len(classes), (count,))
    return classes[labels] + 3 * torch.randn(count, *classes.shape[1:]), labels


@workload
def vit() -> Workload:
    """A stock ViT classifier, with an evaluation."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=16, patch_size=4, num_labels=10, num_hidden_layers=2, **SIZES)
    model, classes = ViTForImageClassification(config), torch.randn(10, 3, 16, 16)

    def loss() -> Tensor:
        images, labels = noisy_images(classes, 8)
        return model(pixel_values=images, labels=labels).loss

    return training(model, loss, evaluate=True)


@workload
def cell() -> Workload:
    """A GRU cell that a Python loop unrolls, 15 to 29 times."""
    model = nn.ModuleList([nn.GRUCell(8, 32), nn.Linear(32, 1)])

    def loss() -> Tensor:
        length = int(torch.randint(15, 30, ()))
        sequence, state = torch.randn(length, 16, 8), None
        for frame in sequence:
            state = model[0](frame, state)
        return mse_loss(model[1](state), sequence[-1, :, :1])

    return training(model, loss, clip=True)


@workload
def pinn() -> Workload:
    """A physics-informed network: its loss holds first and second derivatives of its output."""
    hidden = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
    model = nn.Sequential(*hidden, nn.Linear(32, 1))

    def loss() -> Tensor:
        points = torch.rand(128, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        equation = (slope[:, 1] - curvature[:, 0]).square().mean()
        boundary = (model(points * torch.eye(2)[0]) - points[:, :1].sin()).square().mean()
        return equation + boundary

    return training(model, loss, clip=True)


@workload
def gan() -> Workload:
    """A small DCGAN: two models and two optimizers, which take turns."""
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(16, 16, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(8, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 1, 4), nn.Flatten(0)),
    )
    generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, (0.5, 0.999))
    is_real, is_fake = torch.ones(8), torch.zeros(8)

    def step() -> None:
        real, fake = torch.randn(8, 1, 16, 16).tanh(), generator(torch.randn(8, 16, 1, 1))
        critic_optimizer.zero_grad()
        real_loss = binary_cross_entropy_with_logits(critic(real), is_real)
        fake_loss = binary_cross_entropy_with_logits(critic(fake.detach()), is_fake)
        (real_loss + fake_loss).backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        binary_cross_entropy_with_logits(critic(fake), is_real).backward()
        generator_optimizer.step()

    return Workload(step, [(generator, generator_optimizer), (critic, critic_optimizer)])


@workload
def t5() -> Workload:
    """A stock encoder-decoder that learns to copy. The length varies."""
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 2}
    config = T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config)

    def loss() -> Tensor:
        tokens = counting_tokens(4, VOCABULARY)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return training(model, loss, clip=True)


@workload
def checkpointed_gpt2() -> Workload:
    """A stock GPT-2 whose four blocks are checkpointed. The length varies."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 4, "n_positions": 24, "vocab_size": VOCABULARY}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss() -> Tensor:
        tokens = counting_tokens(2, VOCABULARY)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return training(model, loss, clip=True)


@workload
def residual_cnn() -> Workload:
    """A stock ResNet of four blocks with batch norm, with an evaluation."""
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", num_labels=10, **sizes))
    classes = torch.randn(10, 3, 16, 16)

    def loss() -> Tensor:
        images, labels = noisy_images(classes, 8)
        return model(pixel_values=images, labels=labels).loss

    return training(model, loss, evaluate=True)


@workload
def small_transformer() -> Workload:
    """Two of torch's own encoder layers, of width 128, on 8 sequences of 16."""
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    head = nn.Flatten(), nn.Linear(16 * 128, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), *head)

    def loss() -> Tensor:
        logits = model(torch.randn(8, 16, 128))
        return cross_entropy(logits, torch.randint(3, (8,))) + 0.1 * logits.square().mean()

    return training(model, loss)


def two_layers(inputs: int, outputs: int, between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), between, nn.Linear(64, outputs))


@workload
def experts() -> Workload:
    """Each batch is routed to other experts, of 512."""
    gate = nn.Linear(32, 512)
    pool = nn.ModuleList(two_layers(32, 32, nn.GELU()) for _ in range(512))
    model = nn.ModuleDict({"gate": gate, "pool": pool})

    def loss() -> Tensor:
        x = torch.randn(32, 32)
        weight, choice = gate(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for expert in choice.unique().tolist():
            rows = (choice == expert).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, pool[expert](x[rows]) * weight[rows, None])
        return (mixed - x).square().mean()

    return training(model, loss, torch.optim.SGD(model.parameters(), 1e-2))


@workload
def rollouts() -> Workload:
    """An update after 2,000 actions, each chosen under `no_grad`."""
    actor, critic = two_layers(4, 2, nn.Tanh()), two_layers(4, 1, nn.Tanh())
    model = nn.ModuleDict({"actor": actor, "critic": critic})

    def loss() -> Tensor:
        state, rows = torch.randn(4), []
        for _ in range(2000):
            with torch.no_grad():
                policy = Categorical(logits=actor(state))
                action = policy.sample()
                rows.append((state, action, policy.log_prob(action), critic(state)))
            state = 0.9 * state + 0.1 * torch.randn(4) + 0.1 * action.item()
        states, actions, before, values = map(torch.stack, zip(*rows, strict=True))
        returns = -states.square().sum(-1)
        ratio = (Categorical(logits=actor(states)).log_prob(actions) - before).exp()
        fit = (critic(states)[:, 0] - returns).square().mean()
        return fit - (ratio * (returns - values[:, 0])).mean()

    return training(model, loss, torch.optim.Adam(model.parameters()))

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, observe, update
from torch import nn

RULE = "update-underflow"


def fine_tune(norm):
    optimizer = torch.optim.SGD(norm.parameters(), lr=1e-5)
    for x, _ in batches():
        update(optimizer, (norm(x.bfloat16()) - 1).square().mean())


@broken(RULE)
def test_float16_gain_under_sgd():
    gain = nn.Parameter(torch.full((4,), 8.0, dtype=torch.float16))  # blame
    optimizer = torch.optim.SGD([gain], lr=1e-4)
    for x, _ in batches():
        update(optimizer, (x.half() * gain).abs().mean())


@broken(RULE)
def test_fine_tuning_rate_on_a_bfloat16_embedding():
    table = nn.Embedding.from_pretrained(torch.rand(5, 4) + 1, freeze=False)
    table.to(torch.bfloat16)  # blame
    optimizer = torch.optim.AdamW(table.parameters(), lr=1e-5)
    for _ in range(8):
        update(optimizer, table(torch.arange(5)).square().mean())


@broken(RULE)
def test_cast_on_a_line_of_its_own():
    norm = nn.LayerNorm(4)
    norm.bfloat16()  # blame
    fine_tune(norm)


def test_cast_before_the_watch_is_not_laid_on_the_step():
    norm = nn.LayerNorm(4).bfloat16()
    (finding,) = observe(lambda: fine_tune(norm)).faults
    assert (finding.label, finding.related) == ("adds less than the gap to the next number", ())


@healthy
def test_bfloat16_with_a_paused_group():
    body, head = nn.Linear(4, 4).bfloat16(), nn.Linear(4, 1, bias=False).bfloat16()
    groups = [{"params": body.parameters(), "lr": 0.0}, {"params": head.parameters()}]
    optimizer = torch.optim.Adam(groups, lr=0.02)
    for x, y in batches():
        update(optimizer, F.mse_loss(head(body(x.bfloat16())), y.bfloat16()))


@healthy
def test_float32_master_weights():
    model = mlp().bfloat16()
    masters = [nn.Parameter(p.detach().float()) for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=1e-4)
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        for master, working in zip(masters, model.parameters(), strict=True):
            master.grad = working.grad.float()
        optimizer.step()
        for master, working in zip(masters, model.parameters(), strict=True):
            working.data.copy_(master.data)

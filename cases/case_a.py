"""Case A, single model: two losses on the same output."""

from fixture import Fixture
from networks import Net
from torch.nn.functional import mse_loss
from torch.optim import Adam

run = Fixture(__doc__)
model = run.initialize(Net())
optimizer = Adam(model.parameters(), lr=1e-3)
model, optimizer = run.prepare(model, optimizer)

for images, target in run.batches():
    optimizer.zero_grad()  # Check1

    output = model(images)
    loss1 = mse_loss(output, target)
    loss2 = mse_loss(output, target)  # Check2

    match run.args.backward:  # Check3
        case "loss1":
            run.backward(loss1)
        case "loss2":
            run.backward(loss2)
        case "sum":
            run.backward(loss1 + loss2)
        case "twice":
            run.backward(loss1)
            with run.averaging(model):  # DDP averages only a model's first backward
                run.backward(loss2)
        case "retain":
            run.backward(loss1, retain_graph=True)
            with run.averaging(model):
                run.backward(loss2)

    optimizer.step()  # Check4

run.summarize(model=model)

"""Case B, duplicated: model2 reads model's output, so loss2 flows back through both."""

from fixture import Fixture
from networks import Head, Net
from torch.nn.functional import mse_loss
from torch.optim import Adam

run = Fixture(__doc__)
model = run.initialize(Net())
model2 = run.initialize(Head())
optimizer = Adam([*model.parameters(), *model2.parameters()], lr=1e-3)
model, model2, optimizer = run.prepare(model, model2, optimizer)

for images, target in run.batches():
    optimizer.zero_grad()  # Check1

    output = model(images)
    output2 = model2(output)
    loss1 = mse_loss(output, target)
    loss2 = mse_loss(output2, target)  # Check2

    match run.args.backward:  # Check3
        case "loss1":
            run.backward(loss1)
        case "loss2":
            run.backward(loss2)
        case "sum":
            run.backward(loss1 + loss2)
        case "twice":
            run.backward(loss1)
            with run.averaging(model, model2):  # DDP averages only a model's first backward
                run.backward(loss2)
        case "retain":
            run.backward(loss1, retain_graph=True)
            with run.averaging(model, model2):
                run.backward(loss2)

    optimizer.step()  # Check4

run.summarize(model=model, model2=model2)

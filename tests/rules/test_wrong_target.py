import torch
import torch.nn.functional as F
from harness import noted, observe, update, without_note
from learnable import adam, classifier, points
from torch import nn

RULE = "wrong-target"


def bigrams():
    return nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))


@noted(RULE)
def test_shifted_by_the_dataset_and_by_the_loss():
    optimizer = adam(model := bigrams())
    for text in torch.randint(40, (3, 8, 13)):
        x, y = text[:, :-1], text[:, 1:]
        update(optimizer, F.cross_entropy(model(x)[:, :-1].mT, y[:, 1:]))  # blame


@noted(RULE)
def test_shifted_twice_with_time_first_and_a_loss_by_hand():
    optimizer = adam(model := bigrams())
    for text in torch.randint(40, (3, 14, 8)):
        chosen = model(text[:-2]).log_softmax(-1).gather(-1, text[2:, :, None])  # blame
        update(optimizer, -chosen.mean())


@without_note(RULE)
def test_a_second_head_looks_two_tokens_ahead():
    body, near, far = nn.Embedding(40, 8), nn.Linear(8, 40), nn.Linear(8, 40)
    optimizer = adam(body, near, far)
    for text in torch.randint(40, (3, 8, 14)):
        hidden = body(text[:, :-2])
        loss = F.cross_entropy(near(hidden).mT, text[:, 1:-1])
        update(optimizer, loss + F.cross_entropy(far(hidden).mT, text[:, 2:]))


@noted(RULE)
def test_masks_that_were_scaled_and_then_truncated():
    optimizer = adam(model := nn.Conv2d(1, 1, 1))
    for images in torch.randn(30, 4, 1, 8, 8):
        masks = ((images > 0) / 255).long().float()
        update(optimizer, F.binary_cross_entropy_with_logits(model(images), masks))  # blame


@noted(RULE)
def test_a_lookup_that_always_falls_back():
    optimizer, numbers = adam(model := classifier()), {"0": 0, "1": 1, "2": 2, "3": 3}
    for _ in range(8):
        x, y = points()
        y = torch.tensor([numbers.get(label, 0) for label in y.tolist()])
        update(optimizer, F.cross_entropy(model(x), y))  # blame


@without_note(RULE)
def test_a_contrastive_loss_whose_match_comes_first():
    optimizer = adam(model := nn.Linear(8, 4))
    for _ in range(30):
        x, queue = torch.randn(16, 8), torch.randn(4, 7)
        query = model(x)
        scores = torch.cat([(query * x[:, :4]).sum(1, True), query @ queue], 1)
        update(optimizer, F.cross_entropy(scores, torch.zeros(16).long()))


@without_note(RULE)
def test_a_critic_with_labels_from_lists():
    optimizer = adam(critic := nn.Linear(8, 1))
    real, fake = torch.tensor([[1.0]] * 16), torch.tensor([[0.0]] * 16)
    for _ in range(30):
        loss = F.binary_cross_entropy_with_logits(critic(torch.randn(16, 8) + 1), real)
        update(
            optimizer, loss + F.binary_cross_entropy_with_logits(critic(torch.randn(16, 8)), fake)
        )


@without_note(RULE)
def test_a_rare_class_that_is_learnt():
    optimizer = adam(model := classifier(classes=2), lr=0.05)
    for _ in range(120):
        x = torch.randn(256, 8)
        update(optimizer, F.cross_entropy(model(x), (x[:, 0] > 1.7).long()))


@noted(RULE)
def test_one_folder_after_another():
    optimizer, (x, y) = adam(model := classifier()), points(1000)
    for rows in y.argsort().split(10):
        update(optimizer, F.cross_entropy(model(x[rows]), y[rows]))  # blame


@noted(RULE)
def test_positives_and_then_negatives():
    optimizer = adam(model := nn.Linear(8, 1))
    y = torch.cat([torch.ones(160, 1), torch.zeros(320, 1)])
    for x, label in zip((torch.randn(480, 8) + y).split(16), y.split(16), strict=True):
        update(optimizer, F.binary_cross_entropy_with_logits(model(x), label))  # blame


@without_note(RULE)
def test_batches_of_two_are_often_of_one_class():
    optimizer = adam(model := classifier(classes=2))
    for _ in range(30):
        x, y = points(2, classes=2)
        update(optimizer, F.cross_entropy(model(x), y))


@noted(RULE)
def test_the_head_of_another_task():
    optimizer = adam(model := classifier(classes=100))
    for _ in range(30):
        x, y = points()
        update(optimizer, F.cross_entropy(model(x), y))  # blame


@noted(RULE)
def test_labels_that_were_cast_to_flags():
    optimizer = adam(model := classifier(classes=8))
    for _ in range(30):
        x, y = points(classes=8)
        hot = F.one_hot((y > 2).long(), 8).float()
        update(optimizer, F.cross_entropy(model(x), hot))  # blame


@without_note(RULE)
def test_a_text_that_uses_little_of_its_vocabulary():
    optimizer = adam(model := bigrams())
    for text in torch.randint(6, (30, 8, 13)):
        update(optimizer, F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]))


@without_note(RULE)
def test_the_place_of_the_match_is_given_as_a_list():
    optimizer = adam(model := nn.Linear(8, 4))
    for x in torch.randn(30, 16, 8):
        scores = torch.cat([(model(x) * x[:, :4]).sum(1, True), model(x) @ torch.randn(4, 7)], 1)
        update(optimizer, F.cross_entropy(scores / 0.1, torch.tensor([0] * 16)))


def test_one_line_that_scores_heads_of_two_sizes_counts_the_classes_of_one():
    def form():
        model = nn.Linear(4, 19)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(3):
            heads = model(torch.randn(64, 4)).split([3, 16], 1)
            losses = [F.cross_entropy(h, torch.arange(64) % h.shape[1]) for h in heads]
            optimizer.zero_grad()
            sum(losses).backward()
            optimizer.step()

    (targets,) = observe(form).record.stages.targets
    assert targets.classes == targets.profile.distinct == 3

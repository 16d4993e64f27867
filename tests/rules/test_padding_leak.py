import torch
import torch.nn.functional as F
from harness import broken, noted, without_note
from sequences import WIDTH, Net, attention, classify, fit, padded_texts, texts
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

RULE = "padding-leak"
quiet = without_note(RULE)


def real_mean(x, padded):
    return x.masked_fill(padded[..., None], 0).sum(1) / (~padded).sum(1, keepdim=True)


@broken(RULE, says="mask of the padded keys")
def test_mask_is_used_for_pooling_and_not_for_attention():
    layer = attention()

    def body(x, padded):
        seen, _ = layer(x, x, x)  # blame
        return real_mean(seen, padded)

    classify(Net(body, layer, outputs=2), padded_texts)


@broken(RULE)
def test_mask_of_ones_is_added_to_the_scores():
    def body(x, padded):
        mask = padded[:, None].float()
        return F.scaled_dot_product_attention(x / 4, x, x, mask)[:, 0]  # blame

    classify(Net(body, outputs=2), padded_texts)


@noted(RULE)
def test_last_state_comes_after_the_padding():
    gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def body(x):
        return gru(x)[1][0]  # blame

    classify(Net(body, gru, outputs=2), lambda: padded_texts()[:1])


@noted(RULE)
def test_maximum_over_the_padding_in_a_batch_twice_as_large_as_it_is_long():
    def body(x):
        return x.amax(1)  # blame

    model = Net(body, outputs=2)
    tokens = padded_texts()[0].repeat(3, 1)
    fit(model, lambda: F.cross_entropy(model(tokens), torch.arange(18) % 2))


@noted(RULE)
def test_mean_where_samples_positions_and_features_are_equally_many():
    def body(x):
        return x.mean(1)  # blame

    model = Net(body, outputs=2)
    lengths = torch.tensor([WIDTH, 9, 2, *range(3, WIDTH)])
    tokens = texts(WIDTH, WIDTH).masked_fill(torch.arange(WIDTH) >= lengths[:, None], 0)
    fit(model, lambda: F.cross_entropy(model(tokens), torch.arange(WIDTH) % 2))


def packed(attend):
    places = nn.Embedding(8, WIDTH)
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3]).repeat(6, 1)
    model = Net(lambda x, positions: attend(x + places(positions)), places)

    def loss():
        tokens = texts()
        return F.cross_entropy(model(tokens[:, :-1], positions).mT, tokens[:, 1:])

    fit(model, loss)


@noted(RULE)
def test_packed_documents_see_each_other():
    packed(lambda x: F.scaled_dot_product_attention(x / 4, x, x, is_causal=True))  # blame


@quiet
def test_packed_documents_with_a_mask_between_them():
    visible = torch.block_diag(*[torch.ones(4, 4).tril().bool()] * 2)
    packed(lambda x: F.scaled_dot_product_attention(x / 4, x, x, visible))


@quiet
def test_masked_attention_and_a_mean_over_the_real_tokens():
    layer = attention()
    model = Net(lambda x, padded: real_mean(layer(x, x, x, padded)[0], padded), layer, outputs=2)
    classify(model, padded_texts)


@quiet
def test_packed_sequence():
    gru = nn.GRU(WIDTH, WIDTH)

    def body(x, padded):
        return gru(pack_padded_sequence(x, (~padded).sum(1), True, False))[1][0]

    classify(Net(body, gru, outputs=2), padded_texts)


@quiet
def test_sum_over_padding_whose_embedding_is_zero():
    model = Net(lambda x: x.sum(1), outputs=2)
    model.embed = nn.Embedding(40, WIDTH, padding_idx=0)
    classify(model, lambda: padded_texts()[:1])


@noted(RULE)
def test_mask_compares_with_another_id():
    class Encoder(Net):
        def forward(self, tokens):
            visible = tokens != 39  # blame
            return super().forward(tokens, visible[:, None])

    model = Encoder(lambda x, mask: F.scaled_dot_product_attention(x / 4, x, x, mask)[:, 0])
    classify(model, lambda: padded_texts()[:1])


@quiet
def test_scores_are_picked_for_each_position_and_masked_afterwards():
    model = Net(lambda x, _: x, outputs=3)

    def loss():
        (tokens, padded), tags = padded_texts(), torch.randint(3, (6, 9))
        scores = model(tokens, padded).log_softmax(-1)
        return -sum(scores[range(6), t, tags[:, t]] * ~padded[:, t] for t in range(9)).mean()

    fit(model, loss)


@quiet
def test_mask_selects_the_scores_for_the_loss():
    layer = attention()
    model = Net(lambda x, padded: layer(x, x, x, padded)[0], layer, outputs=3)

    def loss():
        tokens, padded = padded_texts()
        real = ~padded
        return F.cross_entropy(model(tokens, padded)[real], torch.randint(3, (6, 9))[real])

    fit(model, loss)

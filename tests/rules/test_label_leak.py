import torch
import torch.nn.functional as F
from harness import broken, mlp, noted, observe, sgd, update, without_note
from sequences import WIDTH, Net, attention, fit, predict_the_next_token, texts
from torch import nn

RULE = "label-leak"
quiet = without_note(RULE)


def causal():
    layer = attention()

    def body(x):
        return layer(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1]).triu(1).bool())[0]

    return Net(body, layer)


@broken(RULE, says="whose target it is")
def test_no_causal_mask():
    def body(x):
        return F.scaled_dot_product_attention(x, x, x)  # blame

    predict_the_next_token(Net(body))


@broken(RULE, says="-inf")
def test_hidden_scores_are_set_to_zero():
    def body(x):
        scores = (x @ x.mT / WIDTH).masked_fill(torch.ones(8, 8).triu(1).bool(), 0)  # blame
        return scores.softmax(-1) @ x

    predict_the_next_token(Net(body))


@broken(RULE, says="look back only")
def test_convolution_padded_on_both_sides():
    conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)  # blame
    predict_the_next_token(Net(lambda x: conv(x.mT).mT, conv))


@broken(RULE, says="look back only")
def test_language_model_that_reads_both_ways():
    lstm = nn.LSTM(WIDTH, 8, batch_first=True, bidirectional=True)  # blame
    predict_the_next_token(Net(lambda x: lstm(x)[0], lstm))


@broken(RULE)
def test_one_of_two_calls_of_a_helper_lacks_the_mask():
    def attend(x, is_causal=False):
        return x + F.scaled_dot_product_attention(x / 4, x, x, is_causal=is_causal)

    def body(x):
        x = attend(x, is_causal=True)
        return attend(x)  # blame

    predict_the_next_token(Net(body))


@broken(RULE, says="shift the targets")
def test_labels_are_the_inputs():
    model = causal()

    def loss():
        tokens = texts()
        return F.cross_entropy(model(tokens).mT, tokens)  # blame

    fit(model, loss)


@broken(RULE)
def test_window_includes_the_value_to_forecast():
    model = mlp(12)

    def loss():
        window = torch.randn(10, 12)
        target = window[:, -1:]  # blame
        return F.mse_loss(model(window), target)

    fit(model, loss)


@broken(RULE, says="leave column 1 out")
def test_the_wrong_column_is_dropped():
    model = mlp()

    def loss():
        table = torch.randn(10, 5)
        target = table[:, 1:2]  # blame
        return F.mse_loss(model(table[:, :-1]), target)

    fit(model, loss)


@quiet
def test_causal_model_with_shifted_labels():
    predict_the_next_token(causal())


@quiet
def test_a_prompt_that_sees_itself_whole_and_is_left_out_of_the_loss():
    hidden = torch.ones(8, 8).triu(1).bool()
    hidden[:4, :4] = False
    model = Net(lambda x: F.scaled_dot_product_attention(x / 4, x, x, ~hidden))

    def loss():
        tokens = texts()
        losses = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
        return (losses * (torch.arange(8) >= 3)).mean()

    fit(model, loss)


@quiet
def test_sequence_autoencoder():
    layer = attention()
    model = Net(lambda x: layer(x, x, x)[0], layer)
    fit(model, lambda: F.cross_entropy(model(tokens := texts()).mT, tokens))


@quiet
def test_learning_to_reverse_a_text():
    layer = attention()
    model, tokens = Net(lambda x: layer(x, x, x)[0], layer), torch.cat([texts() for _ in range(5)])
    fit(model, lambda: F.cross_entropy(model(tokens).mT, tokens.flip(1)))


@quiet
def test_learning_to_rotate_a_vector():
    model = nn.Linear(8, 8)
    fit(model, lambda: F.mse_loss(model(x := torch.randn(16, 8)), x.roll(1, 1)))


@broken(RULE)
def test_next_tokens_made_by_a_roll():
    def body(x):
        return F.scaled_dot_product_attention(x, x, x)  # blame

    model = Net(body)
    fit(model, lambda: F.cross_entropy(model(tokens := texts()).mT, tokens.roll(-1, 1)))


@broken(RULE)
def test_horizon_starts_on_the_windows_last_value():
    model = nn.Linear(8, 4)

    def loss():
        series = torch.randn(16, 11)
        target = series[:, 7:]  # blame
        return F.mse_loss(model(series[:, :8]), target)

    fit(model, loss)


@quiet
def test_toy_task_that_asks_for_the_first_feature():
    model, table = mlp(), torch.randn(30, 4)
    batches = iter(torch.utils.data.DataLoader([*zip(table, table[:, :1], strict=True)], 10))

    def loss():
        x, y = next(batches)
        return F.mse_loss(model(x), y)

    fit(model, loss)


def forecast(decoder_input):
    conv, head = nn.Conv1d(3, 3, 3, padding=1), nn.Linear(10, 4)

    def loss():
        series = torch.randn(6, 12, 3)
        return F.mse_loss(head(conv(decoder_input(series).mT)).mT, series[:, -4:])

    fit(nn.ModuleList([conv, head]), loss)


@broken(RULE)
def test_a_decoder_starts_from_the_values_that_it_is_to_forecast():
    forecast(lambda series: F.pad(series[:, -6:], (0, 0, 0, 4)))  # blame


@quiet
def test_a_decoder_starts_from_the_values_before_those():
    forecast(lambda series: F.pad(series[:, -10:-4], (0, 0, 0, 4)))


@broken(RULE, says="cut at the end")
def test_padded_convolution_is_trimmed_at_the_wrong_end():
    conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2)

    def body(x):
        padded = conv(x.mT)
        return padded[..., 2:].mT  # blame

    predict_the_next_token(Net(body, conv))


@broken(RULE)
def test_mask_of_zeros_and_ones_is_added_to_the_scores():
    layer = attention()

    def body(x):
        mask = torch.ones(8, 8).tril()  # blame
        return layer(x, x, x, attn_mask=mask)[0]

    predict_the_next_token(Net(body, layer))


@quiet
def test_sentence_vae_whose_posterior_reads_the_whole_sentence():
    encode, decode = nn.Linear(WIDTH, 2 * WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)

    def body(x):
        mean, spread = encode(x.mean(1)).chunk(2, -1)
        return decode(x, (mean + spread.exp() * torch.randn_like(mean))[None])[0]

    predict_the_next_token(Net(body, encode, decode))


@quiet
def test_later_stage_that_smooths_a_causal_prediction():
    decode, smooth = nn.GRU(5, 5, batch_first=True), nn.Conv1d(5, 5, 3, padding=1)

    def loss():
        frames = torch.randn(6, 11, 5)
        first = decode(frames[:, :-1])[0]
        return F.mse_loss(first, frames[:, 1:]) + F.mse_loss(smooth(first.mT).mT, frames[:, 1:])

    fit(nn.ModuleList([decode, smooth]), loss)


@noted(RULE)
def test_a_generator_that_is_scored_on_its_own_condition():
    generator, critic = nn.Linear(7, 6), nn.Linear(6, 1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(6):
        condition = torch.randint(2, (64, 1)).float()
        given = torch.cat([torch.randn(64, 6), condition], 1)  # blame
        update(for_critic, critic(generator(given).detach()).mean() - critic(given[:, :6]).mean())
        sample = generator(given)
        obeys = F.cross_entropy(sample[:, :2], condition[:, 0].long())  # blame
        update(for_generator, obeys - critic(sample.tanh()).mean())


def test_a_condition_stays_a_note_where_its_pass_is_counted_to_the_step_before():
    def form():
        generator, critic, reader = nn.Linear(7, 6), nn.Linear(6, 1), nn.Linear(6, 2)
        for_generator, for_all = sgd(generator), sgd(generator, critic, reader)
        for _ in range(6):
            condition = torch.randint(2, (64, 1)).float()
            given = torch.cat([torch.randn(64, 6), condition], 1)
            update(for_generator, -critic(generator(given)).mean())
            update(for_generator, generator(given).square().mean())
            sample = generator(given)
            obeys = F.cross_entropy(reader(sample), condition[:, 0].long())
            update(for_all, obeys + critic(sample.detach()).square().mean())

    outcome = observe(form)
    assert [f.severity for f in outcome.findings if f.rule == RULE] == ["note"]

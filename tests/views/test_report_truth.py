"""In real Chromium: what the report shows is what happened, in runs that could mislead it."""

import math
import re
import runpy
import statistics
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._views.routes import routes_text

pytestmark = pytest.mark.browser

IN_WINDOW = """() => {
  const [own, view] = [document.activeElement, document.getElementById("graph-view")];
  const { left, top, bottom } = own.getBoundingClientRect();
  const frame = view.getBoundingClientRect();
  const end = own.matches(".cluster") ? top + 20 : bottom;
  const below = document.querySelector("nav").getBoundingClientRect().bottom;
  return left >= frame.left && left < frame.right
    && top >= Math.max(below, frame.top) && end <= Math.min(innerHeight, frame.bottom);
}"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sgd(*modules, lr=0.01):
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=lr)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def body_and_head(steps, cut=(), nan=()):
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = sgd(body, head)
    with gradlab.watch(body=body, head=head) as trace:
        for step in range(steps):
            hidden = body(torch.randn(8, 4))
            output = head(hidden.detach() if step in cut else hidden)
            loss = (output * (step not in nan)).square().sum().sqrt()
            update(optimizer, loss)
    return trace


def words(locator):
    return " ".join(locator.inner_text().split())


def row(page, name):
    return page.locator(".heat tbody tr").filter(has=page.get_by_text(name, exact=True))


def test_a_late_cut_is_shown_where_it_is(page, show, capsys):
    trace = body_and_head(80, cut=range(25, 80))
    show(trace)
    assert "reached, at times cut at line" in capsys.readouterr().out
    assert [cell["reason"] for cell in trace.routes()] == ["cut in some steps", None]
    assert (
        "at times cut at" in words(row(page, "body")) and words(row(page, "head")) == "head reached"
    )
    page.select_option("#graph-step", index=0)
    assert page.locator(".node.cut, .node.flagged").count() == 0
    page.get_by_text("Show in graph").click()
    assert page.text_content(".node.flagged:focus .title") == "cut: .detach()"
    assert page.input_value("#graph-step") == "step 26: loss"
    assert "step 25 was not traced" in page.inner_text(".graph-note")
    assert page.input_value("#checks-step") == "step 25"
    latest = page.locator("#curves-table tbody tr").first.locator("td").nth(1)
    assert re.fullmatch(r"None \(\S+ in step 24\)", latest.inner_text())


def test_a_nan_in_an_untraced_step_has_no_graph_and_says_why(page, show):
    show(body_and_head(45, nan=[40]))
    assert page.get_by_text("Show in graph").count() == page.locator(".flagged").count() == 0
    assert "none, as step 40 was not traced in full" in page.inner_text(".graph-note")
    assert "NaN" in page.inner_text("#curves-table")
    assert not re.search(r"\bnan\b", page.inner_text("#curves") + page.inner_text("#checks"))


def test_a_gap_is_a_gap_on_a_true_axis(page, show):
    trace = body_and_head(100, cut=range(10, 90))
    show(trace)
    body, head = (p.get_attribute("d") for p in page.locator("#curves-charts path").all()[:2])
    assert (body.count("M"), head.count("M")) == (2, 1)
    strip = page.locator(".strip").first.get_attribute("style")
    grey = [
        float(at) for at in re.findall(r"[\d.]+(?=%)", " ".join(re.findall(r"absent[^,]*", strip)))
    ]
    assert (min(grey), max(grey)) == (10, 90)
    assert words(page.locator(".axis").first) == "step 0 50 99"
    assert "of the 100 steps are shown" in words(page.locator("#curves"))
    for axes in trace.plot_history().axes:
        line = next(line for line in axes.lines if line.get_label() == "body")
        missing = [step for step, value in line.get_xydata() if math.isnan(value)]
        assert (min(missing), max(missing)) == (10, 89)


def test_the_cut_and_the_focus_stay_in_the_window(page, show):
    with gradlab.watch() as trace:
        runpy.run_path(str(Path(__file__).parents[2] / "docs/images/vae.py"))
    show(trace)
    for width, height in ((1920, 1080), (1366, 768), (1024, 600), (390, 700)):
        page.set_viewport_size({"width": width, "height": height})
        page.get_by_text("Show in graph").click()
        assert page.locator(".node.cut:focus").count() == 1 and page.evaluate(IN_WINDOW)
    page.focus("#graph-view")
    for _ in range(4):
        page.keyboard.press("+")
    for _ in range(page.locator("#graph-scene > g").count()):
        page.keyboard.press("Tab")
        assert page.evaluate(IN_WINDOW)


def test_check4_names_the_clip_and_a_weight_says_that_it_varies(page, show):
    net = nn.Linear(4, 2)
    optimizer, norms = sgd(net), []
    with gradlab.watch(net=net) as trace:
        for step in range(3):
            optimizer.zero_grad()
            output = net(torch.ones(4)) * 100
            recon, kl = output[0].square(), output[1].square()
            (recon + (step + 1) / 4 * kl).backward()
            norms.append(nn.utils.clip_grad_norm_(net.parameters(), 1.0).item())
            optimizer.step()
    show(trace)
    page.click("#check4")
    said = words(page.locator("#checks-panel"))
    assert f"clipped from a total norm of {norms[0]:.4g} to 1." in said
    assert re.search(r"test_report_truth.py:\d+ norms.append\(nn.utils.clip_grad_norm_", said)
    assert f"net 1 was {norms[0]:.3g}; weights moved" in said
    assert "kl weight 0.75 (varies)" in words(page.locator(".heat thead"))
    assert "0.75 (varies)" in routes_text(trace._record, Path()).plain


def test_each_kind_of_step_has_a_graph_and_a_gan_has_one_answer(page, show, capsys):
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    maker_opt, critic_opt = sgd(maker), sgd(critic)
    with gradlab.watch(maker=maker, critic=critic, attribute=True) as trace:
        for step in range(9):
            d_loss = critic(maker(torch.randn(8, 2)).detach()).mean()
            update(critic_opt, d_loss)
            if step % 3 == 2:
                g_loss = -critic(maker(torch.randn(8, 2))).mean()
                update(maker_opt, g_loss)
    show(trace)
    options = page.locator("#graph-step option").all_inner_texts()
    assert options == ["step 0: d_loss", "step 2: d_loss and g_loss"]
    page.select_option("#graph-step", index=1)
    assert page.locator('[aria-label^="maker ·"][aria-label*="from g_loss"]').count() == 1
    terminal = capsys.readouterr().out
    assert re.search(r"critic +reached +reached", terminal) and "not reached" not in terminal
    assert (
        words(row(page, "critic").locator("td").nth(1)) == "reached but applied in no measured step"
    )


def test_a_cut_between_two_parts_of_a_module_is_drawn_between_them(page, show):
    vae = nn.ModuleDict(
        {name: nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for name in ("enc", "dec")}
    )
    with gradlab.watch(vae=vae) as trace:
        code = vae.enc(torch.ones(4)) * 2
        vae.dec(code.detach()).sum().backward()
    show(trace)
    names = ("vae.enc.0 ", "vae.enc.1 ", "cut: ", "vae.dec.0 ")
    tops = [page.locator(f'.node[aria-label^="{name}"]').bounding_box()["y"] for name in names]
    assert tops == sorted(tops)


def test_rows_open_down_to_any_block_and_every_list_opens(page, show):
    net = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(30)))
    net[29].requires_grad_(False)
    optimizer = sgd(net[0], net[29])
    with gradlab.watch(net=net) as trace:
        for _ in range(6):
            x = torch.ones(2)
            for block in net:
                x = x + block(x) / 30
            update(optimizer, x.sum())
    show(trace)
    layer = row(page, "net.17.1")
    assert not layer.is_visible()
    row(page, "net.0 and 28 more").get_by_role("button").click()
    row(page, "net.17").get_by_role("button").press("Enter")
    assert layer.is_visible() and words(layer) == "net.17.1 reached"
    row(page, "net.0 and 28 more").get_by_role("button").click()
    assert not layer.is_visible()
    page.get_by_text(f"All {28 * 4} parameters").click()
    assert "net.28.1.bias" in page.inner_text(".finding details pre")


def test_attribution_is_the_whole_runs_with_the_worst_pair_first(page, show, capsys):
    net = nn.Linear(4, 4)
    optimizer, shares = sgd(net, lr=1e-3), []

    def losses(x):
        y = net(x)
        seg, depth, normal = (y[0] - 1).square(), (y[1] - 1).square(), (y[2] - 1).square()
        up, down = (y[3] - 5).square(), (y[3] + 5).square()
        return seg, depth, normal, up, down

    batches = torch.randn(5, 4)
    start = {name: value.clone() for name, value in net.state_dict().items()}
    for x in batches:
        grads = [torch.autograd.grad(t, [*net.parameters()], retain_graph=True) for t in losses(x)]
        norms = [math.hypot(*(grad.norm() for grad in own)) for own in grads]
        shares.append(100 * norms[3] / sum(norms))
        update(optimizer, sum(losses(x)))
    net.load_state_dict(start)
    with gradlab.watch(net=net, attribute=True) as trace:
        for x in batches:
            seg, depth, normal, up, down = losses(x)
            update(optimizer, seg + depth + normal + up + down)
    show(trace)
    share = f"{statistics.median(shares):.0f}% ({min(shares):.0f} to {max(shares):.0f})"
    assert share in capsys.readouterr().out
    assert words(row(page, "net").locator("td").nth(3)).startswith(share)
    assert words(page.locator(".heat th.cosine").first) == "up, down cosine"
    assert words(page.locator(".heat tfoot td").first) == "-1.00"
    assert "Left out: 4 less opposed pairs" in words(page.locator("#losses"))


def test_a_share_that_is_not_finite_says_so(page, show):
    net = nn.Linear(2, 2)
    optimizer = sgd(net)
    with gradlab.watch(net=net, attribute=True) as trace:
        output = net(torch.ones(2))
        fit, broken = output.square().sum(), (output * 0).sqrt().sum()
        update(optimizer, fit + broken)
    show(trace)
    assert "NaN or Inf" in words(row(page, "net")) and "nan" not in words(row(page, "net"))

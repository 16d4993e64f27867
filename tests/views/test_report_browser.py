"""The report in real headless Chromium, offline."""

import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import gradlab
from gradlab._views.render import render

pytestmark = pytest.mark.browser

HOSTILE = ["<script>", "</script><img src=x onerror=alert(1)>", 'a"b\\']


def cut_trace():
    torch.manual_seed(0)
    body, head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    with gradlab.watch(body=body, head=head) as trace:
        for _ in range(3):
            optimizer.zero_grad()
            loss = head(body(torch.ones(4)).detach()).sum()
            loss.backward()
            optimizer.step()
    return trace


def node(page, name):
    return page.locator(f'#graph-scene > g[aria-label^="{name} ·"]')


def find(page, text):
    page.fill("#graph-search", text)
    page.press("#graph-search", "Enter")


def test_the_keyboard_steps_through_the_checks(page, show):
    trace = cut_trace()
    show(trace)
    grads = trace.grads(3, 0)
    norm = (grads["head.weight"].norm ** 2 + grads["head.bias"].norm ** 2) ** 0.5
    page.click("#check1")
    seen = []
    for _ in range(4):
        seen.append(page.locator("#checks-panel tbody td").all_inner_texts())
        page.keyboard.press("ArrowRight")
    assert seen == [
        ["None", "", "None", ""],
        ["None", "the same", "None", "the same"],
        ["None", "the same", f"{norm:.3g}", "was None"],
        ["None", "weights did not move", f"{norm:.3g}", "weights moved"],
    ]


def test_a_module_opens_and_a_finding_shows_its_place(page, show):
    show(cut_trace())
    assert node(page, "head.weight").count() == 0
    node(page, "head").click()
    assert node(page, "head.weight").is_visible()
    page.keyboard.press("Enter")
    assert node(page, "head.weight").count() == 0

    before = page.get_attribute("#graph-scene", "transform")
    page.keyboard.press("+")
    zoomed = page.get_attribute("#graph-scene", "transform")
    page.keyboard.press("ArrowLeft")
    assert len({before, zoomed, page.get_attribute("#graph-scene", "transform")}) == 3

    page.get_by_text("Show in graph").click()
    assert page.locator(".node.flagged:focus .title").text_content() == "cut: .detach()"


def test_gpt2_opens_folded_and_goes_down_to_operations(page, show):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=12, n_embd=8, n_head=2, vocab_size=16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.arange(8)[None]
    with gradlab.watch(model=model, attribute=True) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            output = model(tokens, labels=tokens)
            language, z_loss = output.loss, output.logits.logsumexp(-1).square().mean()
            (language + 0.01 * z_loss).backward()
            optimizer.step()
    assert show(trace).stat().st_size < 3e6
    assert page.locator(".node").count() <= 40
    assert "12 \N{MULTIPLICATION SIGN} GPT2Block" in page.locator(".node.repeat").text_content()
    norm = sum(trace.attribution(i).norm("z_loss", "model.transformer.h.7") for i in (0, 1)) / 2
    block = page.locator(".heat tr:visible", has_text="transformer.h.7")
    assert f"norm {norm:.3g}" in block.inner_text()
    assert page.locator("#shares-charts .series").count() == 3

    find(page, "h.7.attn.c_attn.weight")
    assert "match" in node(page, "model.transformer.h.7.attn.c_attn.weight").get_attribute("class")
    assert node(page, "AddmmBackward0").count() >= 1
    for query, found in (("lm_head.weight", "wte.weight"), ("h.1", "h.1"), ("h.10", "h.10")):
        find(page, query)
        assert page.inner_text("#graph-detail").startswith(f"model.transformer.{found} ·")


def test_a_20000_operation_rnn_opens_down_to_one(page, show):
    weight, state = nn.Parameter(torch.ones(2)), torch.ones(2)
    with gradlab.watch(weight=weight) as trace:
        for _ in range(10_000):
            state = (state * weight).tanh()
        state.sum().backward()
    assert show(trace).stat().st_size < 3e6
    assert page.locator(".node").count() <= 40
    find(page, "TanhBackward")
    assert page.inner_text("#graph-matches") == "1 of 10000"
    assert page.locator(".node.op.match").count() >= 1
    assert page.locator(".node").count() <= 100


def test_hostile_names_stay_text(page, show, capsys):
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(2)) for name in HOSTILE})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch(model=model) as trace:
        for _ in range(3):
            optimizer.zero_grad()
            first, second, third = (model[name].square().sum() for name in HOSTILE)
            (first.detach() + second + third.detach()).backward()  # </script><!-- <img src=x>
            optimizer.step()
    show(trace)
    terminal = capsys.readouterr().out
    drawn = set(ElementTree.fromstring(trace.graph().pipe(format="svg")).itertext())
    for name in HOSTILE:
        assert f"model.{name}" in page.locator(".heat tbody th").all_inner_texts()
        find(page, f"model.{name}")
        assert page.text_content(".node.leaf.match title").startswith(f"model.{name} ·")
        assert f"model.{name}" in drawn
    assert all(f"model.{name}" in terminal for name in HOSTILE[::2])
    assert "</script><!-- <img src=x>" in page.inner_text("#findings")
    assert page.locator("img").count() == 0


def test_a_notebook_holds_two_reports_apart(page):
    inline = cut_trace()._repr_html_()
    page.set_content(f"<h1>notebook</h1>{inline}{inline}")
    first, second = (page.frame_locator("iframe").nth(index) for index in (0, 1))
    first.get_by_role("link", name="Four checks").click()
    first.locator("#check1").click()
    assert first.locator("[aria-selected=true]").get_attribute("id") == "check1"
    assert second.locator("[aria-selected=true]").get_attribute("id") == "check3"
    assert page.evaluate("typeof dagre") == "undefined"


def test_a_narrow_window_cuts_off_no_figure_of_a_layer(page, show):
    page.set_viewport_size({"width": 360, "height": 700})
    show(cut_trace())
    assert page.locator("#curves-table").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_graph_survives_a_narrower_window_and_going_back(page, show):
    report = show(cut_trace())
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    view = page.locator("#graph-view").bounding_box()
    for box in (shown.bounding_box() for shown in page.locator(".node").all()):
        assert view["x"] < box["x"] < box["x"] + box["width"] < view["x"] + view["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.select_option("#checks-step", index=2)
    page.fill("#graph-search", "head")
    report.with_name("other.html").write_text("<p>elsewhere")
    page.goto(report.with_name("other.html").as_uri())
    page.go_back()
    page.evaluate("new Promise(done => setTimeout(done, 50))")  # forms are restored after loading
    step = int(page.input_value("#checks-step").removeprefix("step "))
    grads = cut_trace().grads(3, step)
    norm = (grads["head.weight"].norm ** 2 + grads["head.bias"].norm ** 2) ** 0.5
    assert (step, page.input_value("#graph-search")) == (0, "")
    assert f"{norm:.3g}" in page.inner_text("#checks-panel")


SPILLING = """() => [...document.querySelectorAll("g.node text, g.cluster text")].filter((text) => {
  const box = text.closest("g.node, g.cluster").querySelector("rect, polygon, path").getBBox();
  const { x, width } = text.getBBox();
  return x < box.x || x + width > box.x + box.width;
}).map((text) => text.textContent)"""


def test_labels_stay_in_their_boxes_in_a_wider_font(page, show):
    model = nn.Sequential(nn.Linear(2, 1))
    with gradlab.watch(WWWWWWWWWWMMMMMMMMMM=model) as trace:
        model(torch.ones(2)).sum().backward()
    report = show(trace)
    wide = re.sub(r"--mono: [^;]*", "--mono: sans-serif", report.read_text("utf-8"))
    report.write_text(wide, "utf-8")
    page.reload()
    find(page, "weight")
    assert page.locator("g.node text").count() and page.evaluate(SPILLING) == []

    drawing = render(trace.graph(), "svg").decode()
    assert drawing.count("textLength") == drawing.count("<text")
    page.goto("about:blank")
    page.set_content(f"<style>text {{ font: bold 20px monospace }}</style>{drawing}")
    assert page.locator("g.node text").count() and page.evaluate(SPILLING) == []


WORST_CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) (pen.fillStyle = colour), pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => (c / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const under = (e) => (e ? [...under(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const worded = (e) => e.checkVisibility()
    && [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  const ratios = [...document.querySelectorAll("nav *, main *")].filter(worded).map((e) => {
    const ink = getComputedStyle(e)[e instanceof SVGElement ? "fill" : "color"];
    const [a, b] = [light(under(e)), light([ink])];
    return Math.max(a / b, b / a);
  });
  return [light(under(document.body)), Math.min(...ratios)];
}"""


def test_both_themes_are_legible_and_a_mark_clears_underscores(page, show):
    show(cut_trace())
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        paper, contrast = page.evaluate(WORST_CONTRAST)
        assert (paper > 0.5) == (scheme == "light") and contrast >= 4.5
    clearance = page.locator(".primary mark").evaluate(
        """(mark) => {
          const text = document.createRange();
          text.selectNodeContents(mark);
          const line = parseFloat(getComputedStyle(mark).borderBottomWidth);
          return mark.getBoundingClientRect().bottom - line - text.getBoundingClientRect().bottom;
        }"""
    )
    assert clearance >= 2

"""The routes table fits a screen, elides no name, and says what it leaves out."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._trace.model import Site, SiteId
from gradlab._views.routes import routes_text
from gradlab._views.terminal import hanging

X = torch.ones(3, 2)
HERE = Path(__file__).parent


def shown(trace):
    lines = routes_text(trace._record, HERE).plain.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    return [" ".join(line.split()) for line in lines[1:]]


def stack(depth):
    return nn.ModuleList(nn.Linear(2, 2) for _ in range(depth))


def test_deep_supervision_of_a_partly_frozen_model_fits():
    backbone = nn.ModuleDict({f"layer{i}": nn.Linear(2, 2) for i in range(5)})
    heads = {name: nn.Linear(2, 1) for name in ("label", "box", "overlap")}
    model = nn.ModuleDict({"backbone": backbone, "decoder": stack(6), **heads})
    backbone.layer0.requires_grad_(False), backbone.layer1.requires_grad_(False)
    with gradlab.watch(model=model) as trace:
        hidden, losses = nn.Sequential(*backbone.values())(X), {}
        for depth, layer in enumerate(model.decoder):
            hidden = layer(hidden)
            losses |= {f"{name}_{depth}": head(hidden).norm() for name, head in heads.items()}
        sum(losses.values()).backward()
    lines = shown(trace)
    assert lines[0] == "label_* box_* overlap_*"
    assert "backbone.layer[0-1] frozen frozen frozen" in lines
    assert "decoder.[1-5] reached/unused reached/unused reached/unused" in lines
    assert "box unused reached unused" in lines
    assert "box_*: box_0, box_1 and 4 more" in lines
    assert lines[-1].startswith("`--json` and `--html` have")
    assert len({cell["loss"] for cell in trace.routes()}) == 18


def test_dozens_of_losses_with_the_same_routes_share_a_column():
    net, probe = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch(net=net, probe=probe) as trace:
        out = net(X)
        losses = {f"loss_{a}{b}": out.norm() for a in "abcdef" for b in "abcdef"}
        losses["probing"] = probe(out.detach()).norm()
        sum(losses.values()).backward()
    lines = shown(trace)
    assert lines[0] == "loss_aa +35 probing"
    assert lines[1].startswith("net reached cut at line")


def test_losses_that_are_left_out_are_counted_with_their_cuts():
    heads = nn.ModuleDict({name * 9: nn.Linear(2, 2) for name in "abcdefghijklmn"})
    with gradlab.watch(heads=heads) as trace:
        losses = {name: head(X).norm() for name, head in heads.items()}
        losses["last"] = heads.aaaaaaaaa(X).norm().detach()
        sum(losses.values()).backward()
    lines = shown(trace)
    assert f"not shown: {15 - len(lines[0].split())} more losses, with 1 cut" in lines


def test_a_long_prefix_is_said_once():
    blocks = nn.ModuleList(stack(2) for _ in range(30))
    inner = model = nn.ModuleDict({"wte": nn.Linear(2, 2), "h": blocks})
    for name in ("transformer", "model", "base_model"):
        model = nn.ModuleDict({name: model})
    model.requires_grad_(False)
    with gradlab.watch(model=model) as trace:
        hidden = inner.wte(X)
        for base, adapter in blocks:
            hidden = base(hidden) + adapter.requires_grad_()(hidden)
        loss = hidden.norm()
        loss.backward()
    assert shown(trace) == [
        "loss",
        "model.base_model.model.transformer.",
        "wte frozen",
        "h.* (part frozen) reached",
    ]


def nested(path, module):
    for name in reversed(path.split(".")):
        module = nn.ModuleDict({name: module})
    return module


def test_very_long_names_keep_their_words_and_push_no_loss_out():
    query, value, norm = stack(3)
    attention = nn.ModuleDict({"query_projection": query, "value_projection": value})
    towers = {
        "vision_tower": nested("vision_model.encoder.layers.11.relative_self_attention", attention),
        "language_model": nested("model.decoder.layers.23.encoder_attention_layer_norm", norm),
    }
    model = nested("student_network.base_model.model.model", nn.ModuleDict(towers))
    with gradlab.watch(lightning_module=model) as trace:
        losses = {
            "train/masked_language_modelling_cross_entropy": norm(X).norm(),
            "train/image_text_contrastive_alignment": query(X).norm(),
            "train/auxiliary": value(X).norm(),
        }
        sum(losses.values()).backward()
    text = "\n".join(lines := shown(trace))
    assert "lightning_module.student_network.base_model.model.model." in lines
    assert [text.count(prefix) for prefix in ("base_model", "vision_model", "train/")] == [1, 1, 1]
    assert "query_projection unused reached unused" in lines
    names = " ".join([*losses, *(cell["module"] for cell in trace.routes())])
    assert set(re.findall("[a-z]+", names)) <= set(re.findall("[a-z]+", text))


@pytest.mark.parametrize("indent", range(10, 20))
def test_a_name_in_a_sentence_goes_on_after_a_dot_or_a_comma(indent):
    name = "`" + "base_model.encoder_layers." * 4 + "{node_bias,node_scale,subnode_bias}`"
    lines = hanging(" " * indent, f"{name}: 4 tensors").plain.splitlines()
    assert max(map(len, lines)) <= 80
    assert all(line.endswith((".", ",", ":", " 4")) for line in lines[:-1])
    assert name in "".join(line.strip() for line in lines)


@pytest.fixture
def two_cuts():
    a, b, head = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch(a=a, b=b, head=head) as trace:
        loss = head(a(X).detach() + b(X).data).sum()
        loss.backward()
    sites = trace._record.sites
    return trace, [site for site in sites.values() if site.code in ("a(X).detach()", "b(X).data")]


def test_cuts_in_several_files_name_enough_of_each(two_cuts):
    trace, (first, second) = two_cuts
    assert shown(trace)[1] == f"a cut at line {first.line}"
    first.file, second.file = str(HERE / "gan/net.py"), str(HERE / "vae/net.py")
    assert shown(trace)[1:3] == [
        f"a cut at gan/net.py:{first.line}",
        f"b cut at vae/net.py:{second.line}",
    ]


def test_a_cut_in_a_library_has_the_users_call_beside_it(two_cuts):
    trace, cuts = two_cuts
    sites = trace._record.sites
    sites[call := SiteId(len(sites))] = Site(str(HERE / "train.py"), 9, code="agent.learn()")
    for site in cuts:
        site.file, site.line = "/env/site-packages/agents/ppo.py", 70
        site.library, site.caller = True, call
    lines = shown(trace)
    assert lines[1] == "a cut at ppo.py:70"
    assert lines[5:7] == ["agents/ppo.py:70 a(X).detach()", "from train.py:9 agent.learn()"]

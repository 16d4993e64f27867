"use strict";
// The walk through one step's Check1-4.

const CHECKS = [
  ["after zero_grad", "Each .grad should be None or zero. Anything left here is added to this step's gradient."],
  ["after forward", "The forward pass builds the graph and the losses. It does not touch .grad."],
  ["after backward", "backward adds into .grad wherever a loss reaches. A layer that is still None got no gradient."],
  ["after step", "The optimizer moves the weights. What it finds in .grad stays there until the next zero_grad."],
];

function showChecks(steps, faultStep) {
  let [step, check] = [steps.find((entry) => entry.step === faultStep) ?? steps[0], 0];
  const list = document.querySelector("#checks [role=tablist]");
  const tabs = CHECKS.map(([moment], index) => {
    const tab = html("button", { role: "tab", id: `check${index + 1}`, "aria-controls": "checks-panel" }, html("b", {}, `Check${index + 1} `), moment);
    tab.onclick = () => show(index);
    return tab;
  });
  list.append(...tabs);
  list.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    show(Math.max(0, check + move));
    tabs[check].focus();
  };

  function size([label, norm], [low, high]) {
    if (isPositive(norm)) {
      const fill = (100 * (Math.log10(norm) - low + 1)) / (high - low + 1);
      return html("div", { class: "meter", style: `--fill:${fill}%` }, label);
    }
    const kind = label.startsWith("NaN") ? "broken" : label.startsWith("None") ? "absent" : "zero";
    return html("div", { class: `meter ${kind}` }, label);
  }

  function change({ sizes, moved }) {
    if (check === 0) return "";
    const was = sizes[check - 1][0] === sizes[check][0] ? "" : `was ${sizes[check - 1][0]}`;
    const weights = check < 3 || moved === null ? "" : moved ? "weights moved" : "weights did not move";
    return [was, weights].filter(Boolean).join("; ") || "the same";
  }

  const quoted = (place, code) => html("p", {}, html("code", {}, html("span", { class: "absent" }, `${place}  `), code));

  function show(wanted) {
    check = Math.min(wanted, step.finished ? 3 : 2);
    tabs.forEach((tab, i) => filled(tab, { "aria-selected": i === check, tabindex: i === check ? 0 : -1 }, []));
    tabs[3].disabled = !step.finished;
    const scale = decades(step.layers.flatMap((layer) => layer.sizes.map(([, norm]) => norm)));
    const rows = step.layers.map((layer) =>
      html("tr", {},
        html("th", { scope: "row" }, dotted(layer.name)),
        html("td", { class: "wide" }, size(layer.sizes[check], scale)),
        html("td", { class: "absent" }, change(layer))));
    const panel = filled(byId("checks-panel"), { "aria-labelledby": tabs[check].id }, []);
    panel.replaceChildren(
      ...(check === 3 ? step.changes : []).flatMap(([what, ...line]) => [html("p", {}, html("b", {}, "Before the step, .grad changed. "), what), quoted(...line)]),
      html("p", {}, CHECKS[check][1], step.finished ? "" : " This step never reached its optimizer."),
      ...step.lines[check].map((line) => quoted(...line)),
      html("div", { class: "scroll" }, table(["Layer", "Norm of .grad (log scale)", check ? `Since Check${check}` : ""], rows)));
  }

  chooser("checks-step", steps.map((entry) => `step ${stepName(entry.step)}`), (index) => {
    step = steps[index];
    show(check);
  }).selectedIndex = steps.indexOf(step);
  show(2);
}

if (DATA.checks.length) showChecks(DATA.checks, DATA.fault_step);

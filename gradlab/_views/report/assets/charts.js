"use strict";
// Curves over steps: by layer, and by loss.

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const DASHES = ["none", "7 3", "2 3", "9 3 2 3"];

function viridis(fraction) {
  const at = Math.min(Math.max(fraction, 0), 0.999) * (VIRIDIS.length - 1);
  const [from, to] = VIRIDIS.slice(Math.floor(at));
  return `rgb(${from.map((channel, i) => Math.round(channel + (to[i] - channel) * (at % 1)))})`;
}

/** A line's colour: without the end of the scale that the page would swallow. */
const lineColour = (fraction) => `light-dark(${viridis(0.9 * fraction)}, ${viridis(0.3 + 0.7 * fraction)})`;

const ticks = (first, last, count) => [...new Set(Array.from({ length: count + 1 }, (_, i) => Math.round(first + ((last - first) * i) / count)))];

/**
 * Series are {name, colour, values, dash}. The scale is logarithmic unless `range` is given.
 * A value that cannot be drawn breaks the line; an undefined one is passed over.
 */
function lineChart(title, steps, series, { range, reference } = {}) {
  const [left, right, top, bottom] = [52, 504, 10, 176];
  const [low, high] = range ?? decades([reference, ...series.flatMap((s) => s.values)]);
  const [first, last] = [steps[0], steps.at(-1)];
  const x = (step) => left + (right - left) * (last > first ? (step - first) / (last - first) : 0.5);
  const y = (level) => bottom - ((bottom - top) * (level - low)) / (high - low);
  const levelOf = range ? (value) => value : Math.log10;
  const drawable = range ? (value) => typeof value === "number" : isPositive;
  const rule = (level, kind) => svg("line", { class: kind, x1: left, x2: right, y1: y(level), y2: y(level) });

  const chart = svg("svg", { class: "chart", viewBox: "0 0 530 200", role: "img", "aria-label": title });
  for (let level = low; level <= high; level += range ? 0.5 : Math.ceil((high - low) / 5)) {
    const label = range ? String(level) : `1e${level}`;
    chart.append(rule(level, "grid"), svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, label));
  }
  if (reference !== undefined) chart.append(rule(levelOf(reference), "reference"));
  for (const step of ticks(first, last, 4)) {
    chart.append(svg("text", { x: x(step), y: 194, "text-anchor": "middle" }, step === first ? `step ${stepName(step)}` : stepName(step)));
  }
  for (const { name, colour, values, dash = "none" } of series) {
    const stretches = [[]];
    values.forEach((value, i) => {
      if (drawable(value)) stretches.at(-1).push([x(steps[i]), y(levelOf(value))]);
      else if (value !== undefined && stretches.at(-1).length) stretches.push([]);
    });
    const line = svg("g", { class: "series", style: `color:${colour}` }, svg("title", {}, name));
    const d = stretches.filter((points) => points.length > 1).map((points) => `M${points.join("L")}`).join("");
    if (d) line.append(svg("path", { d, "stroke-dasharray": dash }));
    const dots = stretches.flat().length <= 12 ? stretches : stretches.filter((points) => points.length === 1);
    line.append(...dots.flat().map(([cx, cy]) => svg("circle", { cx, cy, r: 2.6 })));
    chart.append(line);
  }
  return html("figure", {}, html("figcaption", {}, title), chart);
}

const STATES = { none: "var(--absent)", zero: "var(--zero)", broken: "#e8590c" };

/** One layer's row of the heat map. Each colour runs from its step to the next that is shown. */
function strip(steps, values, [low, high]) {
  const [first, end] = [steps[0], steps.at(-1) + 1];
  const at = (step) => `${((100 * (step - first)) / (end - first)).toFixed(2)}%`;
  const colour = (value) => (isPositive(value) ? viridis((Math.log10(value) - low) / (high - low)) : STATES[value === null ? "none" : value === 0 ? "zero" : "broken"]);
  const stops = values.map((value, i) => `${colour(value)} ${at(steps[i])} ${at(steps[i + 1] ?? end)}`);
  return html("div", { class: "strip", style: `background:linear-gradient(90deg,${stops})`, "aria-hidden": true });
}

function showCurves({ steps, layers, healthy }) {
  const colours = layers.map((_, i) => lineColour(i / Math.max(1, layers.length - 1)));
  // A step that has a gradient and no ratio was merely not measured.
  const valuesOf = (layer, key) => layer[key].map((value, i) => (value === null && isPositive(layer.norms[i]) ? undefined : value));
  const series = (key) => layers.map((layer, i) => ({ name: layer.name, colour: colours[i], values: valuesOf(layer, key) }));
  const last = steps.at(-1);

  function latest(layer, key) {
    const [step, value] = layer.latest[key] ?? [];
    if (step === last) return number(value);
    if (layer.unread) return "not read";
    if (step === undefined) return "None";
    const old = `${number(value)} in step ${stepName(step)}`;
    return layer.norms.at(-1) === null ? ["None", html("small", { class: "absent" }, ` (${old})`)] : old;
  }

  const figures = [
    lineChart("Gradient norm", steps, series("norms")),
    lineChart("Update-to-weight ratio", steps, series("ratios"), { reference: healthy }),
  ];
  byId("curves-charts").append(...figures);

  function single(index) {
    for (const chart of figures.map((figure) => figure.querySelector("svg"))) {
      chart.classList.toggle("focused", index !== null);
      chart.querySelectorAll(".series").forEach((line, i) => line.classList.toggle("chosen", i === index));
    }
  }

  const keys = ["norms", "ratios"];
  const scales = keys.map((key) => decades(layers.flatMap((layer) => layer[key])));
  const rows = layers.map((layer, i) => {
    const cells = keys.flatMap((key, k) => [
      html("td", {}, strip(steps, layer[key], scales[k])),
      html("td", {}, latest(layer, key)),
    ]);
    const name = html("th", { scope: "row" }, swatch(colours[i]), dotted(layer.name));
    const row = html("tr", { tabindex: 0 }, name, cells);
    row.onfocus = row.onmouseenter = () => single(i);
    row.onblur = row.onmouseleave = () => single(null);
    return row;
  });
  const gradient = `background:linear-gradient(90deg,${VIRIDIS.map((rgb) => `rgb(${rgb})`)})`;
  const axis = () => html("div", { class: "axis" }, ticks(steps[0], last, last - steps[0] > 9 ? 2 : 1).map((step, i) => html("span", {}, `${i ? "" : "step "}${stepName(step)}`)));
  const heading = (name, [low, high]) => [`${name}: 1e${low}`, html("span", { class: "ramp", style: gradient }), `1e${high}`, axis()];
  const key = [[STATES.none, "None, or not measured"], [STATES.zero, "zero"], [STATES.broken, "NaN or Inf"]];
  byId("curves-table").append(table(["Layer", heading("Norm", scales[0]), `Step ${stepName(last)}`, heading("Ratio", scales[1]), "Latest"], rows));
  byId("curves").append(html("div", { class: "legend" }, key.map(([colour, text]) => html("span", {}, swatch(colour), text))));
}

function showShares({ steps, terms, pairs, modules }) {
  function figure(title, names, values, offset, options) {
    const series = names.map((name, i) => ({ name, colour: colourOf(i + offset), values: values[i], dash: DASHES[i % DASHES.length] }));
    const keys = series.map(({ name, colour, dash }) => {
      const sample = svg("path", { d: "M0 4H24", style: `stroke:${colour}`, "stroke-width": 2, "stroke-dasharray": dash });
      return html("span", {}, svg("svg", { width: 30, height: 8 }, sample), name);
    });
    return filled(lineChart(title, steps, series, options), {}, [html("div", { class: "legend" }, keys)]);
  }

  function show(index) {
    const { norms, cosines } = modules[index];
    const figures = [figure("Gradient norm of each loss", terms, norms, 0)];
    if (pairs.length) figures.push(figure("Cosine between losses", pairs, cosines, terms.length, { range: [-1, 1], reference: 0 }));
    byId("shares-charts").replaceChildren(...figures);
  }

  chooser("shares-module", modules.map((module) => module.name), show);
  show(0);
}

if (DATA.curves) showCurves(DATA.curves);
if (byId("shares-module")) showShares(DATA.shares);

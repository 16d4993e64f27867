"use strict";
// Curves over steps: by layer, and by loss.

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const DASHES = ["none", "7 3", "2 3", "9 3 2 3"];

function viridis(fraction) {
  const at = Math.min(Math.max(fraction, 0), 0.999) * (VIRIDIS.length - 1);
  const [from, to] = VIRIDIS.slice(Math.floor(at));
  return `rgb(${from.map((channel, i) => Math.round(channel + (to[i] - channel) * (at % 1)))})`;
}

/** Series are {name, colour, values, dash}. The scale is logarithmic unless `range` is given. */
function lineChart(title, steps, series, { range, reference } = {}) {
  const [left, right, top, bottom] = [46, 508, 10, 176];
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
  for (const step of new Set([0, 1, 2, 3, 4].map((i) => Math.round(first + ((last - first) * i) / 4)))) {
    chart.append(svg("text", { x: x(step), y: 194, "text-anchor": "middle" }, step === first ? `step ${step}` : String(step)));
  }
  for (const { name, colour, values, dash = "none" } of series) {
    const points = values.flatMap((value, i) => (drawable(value) ? [[x(steps[i]), y(levelOf(value))]] : []));
    const line = svg("g", { class: "series" }, svg("title", {}, name));
    if (points.length > 1) line.append(svg("path", { d: `M${points.join("L")}`, stroke: colour, "stroke-dasharray": dash }));
    if (points.length <= 12) line.append(...points.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.6, fill: colour })));
    chart.append(line);
  }
  return html("figure", {}, html("figcaption", {}, title), chart);
}

/** One layer's row of the heat map by step. */
function strip(values, [low, high]) {
  const canvas = html("canvas", { class: "strip", width: values.length, height: 1, "aria-hidden": true });
  const pen = canvas.getContext("2d");
  values.forEach((value, i) => {
    if (isPositive(value)) pen.fillStyle = viridis((Math.log10(value) - low) / (high - low));
    else pen.fillStyle = value === null ? "#eef1f5" : value === 0 ? "#000" : "#e8590c";
    pen.fillRect(i, 0, 1, 1);
  });
  return canvas;
}

function showCurves({ steps, layers, healthy }) {
  const colours = layers.map((_, i) => viridis((0.9 * i) / Math.max(1, layers.length - 1)));
  const series = (key) => layers.map((layer, i) => ({ name: layer.name, colour: colours[i], values: layer[key] }));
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
      html("td", {}, strip(layer[key], scales[k])),
      html("td", {}, number(layer[key].findLast((value) => value !== null))),
    ]);
    const name = html("th", { scope: "row" }, swatch(colours[i]), html("code", {}, layer.name));
    const row = html("tr", { tabindex: 0 }, name, cells);
    row.onfocus = row.onmouseenter = () => single(i);
    row.onblur = row.onmouseleave = () => single(null);
    return row;
  });
  const gradient = `background:linear-gradient(90deg,${VIRIDIS.map((rgb) => `rgb(${rgb})`)})`;
  const heading = (name, [low, high]) => [`${name}: 1e${low}`, html("span", { class: "ramp", style: gradient }), `1e${high}`];
  const key = [["#eef1f5", "None, or not measured"], ["#000", "zero"], ["#e8590c", "NaN or Inf"]];
  byId("curves-table").append(table(["Layer", heading("Norm", scales[0]), "Latest", heading("Ratio", scales[1]), "Latest"], rows));
  byId("curves").append(html("div", { class: "legend" }, key.map(([colour, text]) => html("span", {}, swatch(colour), text))));
}

function showShares({ steps, terms, pairs, modules }) {
  function figure(title, names, values, offset, options) {
    const series = names.map((name, i) => ({ name, colour: colourOf(i + offset), values: values[i], dash: DASHES[i % DASHES.length] }));
    const keys = series.map(({ name, colour, dash }) => {
      const sample = svg("path", { d: "M0 4H24", stroke: colour, "stroke-width": 2, "stroke-dasharray": dash });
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

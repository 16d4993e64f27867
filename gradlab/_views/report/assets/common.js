"use strict";
// What the views share. The user's names only ever enter the page as text nodes or attributes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["light-dark(#0072B2, #3D9BDC)", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "light-dark(#333333, #F0E442)"];

const byId = (id) => document.getElementById(id);
const colourOf = (index) => COLOURS[index % COLOURS.length];

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const swatch = (colour) => html("span", { class: "swatch", style: `background:${colour}` });

/** A module's name, which may wrap after its dots. */
const dotted = (name) => html("code", {}, name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")]));

function table(headings, rows) {
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", { class: "rows" }, html("thead", {}, head), html("tbody", {}, rows));
}

function chooser(id, labels, choose) {
  const select = filled(byId(id), {}, labels.map((label) => html("option", {}, label)));
  select.addEventListener("change", () => choose(select.selectedIndex));
  return select;
}

/** Non-finite numbers arrive as the strings "nan" and "inf". */
function number(value) {
  if (typeof value !== "number") return value === null ? "None" : value === "nan" ? "NaN" : "Inf";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e4) ? value.toExponential(1) : String(value);
}

const isPositive = (value) => typeof value === "number" && value > 0;

/** The whole powers of ten that enclose the positive values. */
function decades(values) {
  const powers = values.filter(isPositive).map(Math.log10);
  if (!powers.length) return [-1, 0];
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  return [low, Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b))))];
}

const stepName = (step) => step.toLocaleString("en-US");

// The error is on a traceback's last line.
byId("traceback")?.scrollTo(0, byId("traceback").scrollHeight);

// In a notebook's frame, following "#graph" would load the notebook itself.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const section = byId(link.getAttribute("href").slice(1));
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  });
}

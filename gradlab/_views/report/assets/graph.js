"use strict";
// The folded graph. Only what is open gets laid out, so the cost follows the picture, not the model.

const CROWDED = 100; // visible nodes; beyond it, opening one box closes the others
const LONGEST_TITLE = 46;

/** A tree of items: first the vertices, then the folds that hold them. */
class FoldedGraph {
  constructor({ looks, vertices, folds, parents, losses, findings, step }) {
    Object.assign(this, { losses, findings, step });
    this.vertices = vertices.map(([look, ...inputs]) => {
      const [kind, title, detail, by, place, code] = looks[look];
      return { kind, title, detail, by: new Set(by), place, code, inputs };
    });
    this.folds = folds.map(([kind, title, detail, opens]) => ({ kind, title, detail, opens, by: new Set() }));
    this.items = [...this.vertices, ...this.folds];
    this.items.forEach((item, id) => Object.assign(item, { id, parent: this.items[parents[id]] }));
    for (const vertex of this.vertices) {
      for (const fold of this.around(vertex)) {
        for (const loss of vertex.by) fold.by.add(loss);
        fold.hasCut ||= vertex.kind === "cut";
      }
    }
    this.reaching = [...losses.keys()].filter((loss) => this.vertices.some((vertex) => vertex.by.has(loss)));
    for (const fold of this.folds) fold.open = fold.opens;
  }

  /** The folds that hold the item, outermost first. */
  around(item) {
    const folds = [];
    for (let fold = item.parent; fold; fold = fold.parent) folds.unshift(fold);
    return folds;
  }

  /** The item, or the closed fold that stands for it. */
  shown(item) {
    return this.around(item).find((fold) => !fold.open) ?? item;
  }

  /** Open these folds, which lead down from the top. */
  open(folds) {
    for (const fold of folds) fold.open = true;
    if (new Set(this.vertices.map((vertex) => this.shown(vertex))).size <= CROWDED) return;
    for (const fold of this.folds) fold.open = folds.includes(fold);
  }
}

const isFold = (item) => "opens" in item;
const clipped = (text, room) => (text.length > room ? `${text.slice(0, Math.max(1, room - 1))}…` : text);

/** A name without the part that the box around it already shows. */
function shortName(item) {
  const prefix = `${item.parent?.title}.`;
  const rest = item.title.startsWith(prefix) ? item.title.slice(prefix.length) : item.title;
  return /^\d/.test(rest) ? `${item.parent?.title.split(".").at(-1) ?? ""}.${rest}` : rest;
}

function captions(item) {
  const title = (isFold(item) ? "+ " : "") + clipped(shortName(item), LONGEST_TITLE);
  return [title, clipped(item.detail, LONGEST_TITLE) + (item.hasCut ? ", has a cut" : "")];
}

function sizeOf(item) {
  const [title, detail] = captions(item);
  return { width: Math.max(7.3 * title.length, 6.1 * detail.length) + 24, height: detail ? 42 : 30 };
}

/** Pans and zooms the scene, by pointer and by keyboard. */
class Camera {
  constructor(view, scene) {
    Object.assign(this, { view, scene, x: 0, y: 0, scale: 1 });
    let last = null;
    view.onpointerdown = (event) => {
      last = event;
      this.travelled = 0;
    };
    view.onpointermove = (event) => {
      if (!last || !event.buttons) return;
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      this.travelled += Math.hypot(dx, dy);
      this.pan(dx, dy);
      last = event;
    };
    view.onpointerup = view.onpointerleave = () => (last = null);
    view.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
      event.preventDefault();
      const box = view.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 300), event.clientX - box.left, event.clientY - box.top);
    }, { passive: false });
    view.onkeydown = (event) => {
      const move = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
      const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
      if ((!move && !factor) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (move) this.pan(...move);
      else this.zoom(factor);
    };
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.scene.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, x = this.view.clientWidth / 2, y = this.view.clientHeight / 2) {
    const before = this.scale;
    this.scale = Math.min(4, Math.max(0.02, before * factor));
    this.pan((x - this.x) * (1 - this.scale / before), (y - this.y) * (1 - this.scale / before));
  }

  centre({ x, y }, scale = this.scale) {
    Object.assign(this, { scale, x: this.view.clientWidth / 2, y: this.view.clientHeight / 2 });
    this.pan(-x * scale, -y * scale);
  }

  scaleToFit({ width, height }) {
    return Math.min(1.15, this.view.clientWidth / width, this.view.clientHeight / height);
  }

  sees({ x, y }) {
    const [left, top] = [this.x + x * this.scale, this.y + y * this.scale];
    return left > 0 && top > 0 && left < this.view.clientWidth && top < this.view.clientHeight;
  }
}

function showGraph(graphs) {
  const [view, scene, search] = ["graph-view", "graph-scene", "graph-search"].map(byId);
  const camera = new Camera(view, scene);
  const LEGIBLE = 0.7;
  let graph, layout, flagged, matches, matchIndex;

  function reachOf(item) {
    const names = [...item.by].sort((a, b) => a - b).map((loss) => graph.losses[loss]);
    return names.length ? `gets gradient from ${names.join(", ")}` : "gets no gradient";
  }

  const summaryOf = (item) => [item.title, item.detail, reachOf(item), item.place, item.code].filter(Boolean).join(" · ");

  function drawItem(box, marks) {
    const { item, width, height } = box;
    const classes = [item.open ? "cluster" : "node", item.kind, ...(item.by.size ? [] : ["unreached"]), ...marks];
    const group = svg("g", {
      class: classes.join(" "),
      transform: `translate(${box.x - width / 2} ${box.y - height / 2})`,
      tabindex: 0,
      "data-item": item.id,
      "aria-label": summaryOf(item),
    }, svg("title", {}, summaryOf(item)));
    if (item.kind === "repeat" && !item.open) {
      for (const shift of [6, 3]) group.append(svg("rect", { class: "frame", x: shift, y: -shift, width, height, rx: 6 }));
    }
    group.append(svg("rect", { class: "frame", width, height, rx: 6 }));
    if (item.open) {
      group.append(svg("text", { class: "title", x: 7, y: 15 }, clipped(`− ${shortName(item)}`, Math.floor(width / 7.3) - 1)));
    } else {
      const [title, detail] = captions(item);
      const middle = { x: width / 2, "text-anchor": "middle" };
      group.append(svg("text", { class: "title", y: 17, ...middle }, title), svg("text", { class: "detail", y: 31, ...middle }, detail));
      // Each loss keeps its own slot of the stripe, so position tells them apart as well as colour.
      const slot = (width - 8) / graph.reaching.length;
      for (const loss of item.by) {
        group.append(svg("rect", { x: 4 + slot * graph.reaching.indexOf(loss), y: height - 6, width: slot, height: 4, fill: colourOf(loss) }));
      }
    }
    group.addEventListener("focus", () => {
      byId("graph-detail").textContent = summaryOf(item);
      if (!item.open && !camera.sees(box)) camera.centre(box);
    });
    if (isFold(item)) {
      filled(group, { role: "button", "aria-expanded": Boolean(item.open) }, []);
      group.onclick = (event) => (event.detail && camera.travelled > 4) || toggle(item);
      group.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        toggle(item);
      };
    }
    return group;
  }

  function drawEdge(edge) {
    const { points, severed } = edge;
    const [from, to] = [layout.boxes.get(edge.from), layout.boxes.get(edge.to)];
    // Leave and enter a node vertically. An arrow points up only where a module is called twice.
    const down = Math.sign(to.y - from.y);
    const port = (box, towards, side) => ({
      x: Math.min(Math.max(towards.x, box.x - box.width / 3), box.x + box.width / 3),
      y: box.y + (side * box.height) / 2,
    });
    const [start, end] = [port(from, points[0], down), port(to, points.at(-1), -down)];
    const clear = ({ y }) => Math.min(down * (y - start.y), down * (end.y - y)) > 16;
    const route = [start, ...points.filter(clear), { x: end.x, y: end.y - 5 * down }];
    const curves = route.slice(1).map(({ x, y }, i) => {
      const middle = (route[i].y + y) / 2;
      return `C${route[i].x} ${middle} ${x} ${middle} ${x} ${y}`;
    });
    return svg("path", { class: severed ? "edge severed" : "edge", d: `M${start.x} ${start.y}${curves.join("")}V${end.y}` });
  }

  function paint() {
    const marked = Object.entries({ flagged, match: matches }).map(([name, items]) => [name, new Set(items.map((item) => graph.shown(item)))]);
    const draw = (box) => drawItem(box, marked.filter(([, items]) => items.has(box.item)).map(([name]) => name));
    const boxes = [...layout.boxes.values()];
    const clusters = boxes.filter((box) => box.item.open).sort((a, b) => a.item.id - b.item.id);
    const nodes = boxes.filter((box) => !box.item.open).sort((a, b) => a.y - b.y || a.x - b.x);
    scene.replaceChildren(...clusters.map(draw), ...layout.edges.map(drawEdge), ...nodes.map(draw));
  }

  function fit() {
    camera.centre({ x: layout.width / 2, y: layout.height / 2 }, camera.scaleToFit(layout));
  }

  /** Lay out again. Show everything if it stays legible, or else the item. */
  function redraw(item) {
    layout = layOut(graph, sizeOf);
    paint();
    if (!item || camera.scaleToFit(layout) >= LEGIBLE) return fit();
    const box = layout.boxes.get(item);
    camera.centre(box, Math.max(LEGIBLE, Math.min(1, camera.scaleToFit(box))));
  }

  const focusOn = (item) => scene.querySelector(`[data-item="${item.id}"]`).focus({ preventScroll: true });

  function toggle(fold) {
    if (fold.open) fold.open = false;
    else graph.open([...graph.around(fold), fold]);
    redraw(fold);
    focusOn(fold);
  }

  function reveal(item) {
    graph.open(graph.around(item));
    redraw(item);
    byId("graph-detail").textContent = summaryOf(item);
  }

  const placeOf = ({ at, params }) => [...at, ...params].map((id) => graph.items[id]);

  function load(index) {
    graph = new FoldedGraph(graphs[index]);
    [flagged, matches, search.value] = [graph.findings.filter(({ fault }) => fault).flatMap(placeOf), [], ""];
    byId("graph-matches").textContent = "";
    const keys = graph.reaching.map((loss) => [colourOf(loss), `gets gradient from ${graph.losses[loss]}`]);
    keys.push(["#d5d9df", "gets no gradient"]);
    if (graph.findings.length) keys.push(["radial-gradient(#fff 35%, #e69f00)", "glow: part of a finding"]);
    byId("graph-legend").replaceChildren(...keys.map(([colour, text]) => html("span", {}, swatch(colour), text)));
    redraw();
    view.style.height = `${Math.min(Math.max(layout.height, 420), 860)}px`;
    fit();
  }

  search.oninput = () => {
    const query = search.value.trim().toLowerCase();
    const has = (item) => [item.title, item.detail, item.place, item.code].some((text) => text?.toLowerCase().includes(query));
    [matches, matchIndex] = [query ? [...graph.folds, ...graph.vertices].filter(has) : [], -1];
    byId("graph-matches").textContent = query ? `${matches.length} found${matches.length ? ": press Enter" : ""}` : "";
    paint();
  };
  search.onkeydown = (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    matchIndex = (event.shiftKey ? Math.max(matchIndex, 0) + matches.length - 1 : matchIndex + 1) % matches.length;
    byId("graph-matches").textContent = `${matchIndex + 1} of ${matches.length}`;
    reveal(matches[matchIndex]);
  };
  byId("graph-in").onclick = () => camera.zoom(1.25);
  byId("graph-out").onclick = () => camera.zoom(0.8);
  byId("graph-fit").onclick = fit;
  byId("graph-reset").onclick = () => load(select.selectedIndex);
  const select = chooser("graph-step", graphs.map(({ step }) => `step ${step}`), load);

  for (const button of document.querySelectorAll("[data-finding]")) {
    const placeIn = (entry) => entry.findings[button.dataset.finding];
    const placed = graphs.filter((entry) => placeIn(entry).at.length || placeIn(entry).params.length);
    const best = placed.find((entry) => entry.step === placeIn(entry).step) ?? placed[0];
    button.hidden = !best;
    button.onclick = () => {
      load((select.selectedIndex = graphs.indexOf(best)));
      flagged = placeOf(placeIn(best));
      reveal(flagged[0]);
      byId("graph").scrollIntoView();
      focusOn(flagged[0]);
    };
  }
  load(0);
}

if (DATA.graphs.steps.length) showGraph(DATA.graphs.steps);

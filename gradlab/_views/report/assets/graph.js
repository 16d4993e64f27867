"use strict";
// The folded graph. Only what is open gets laid out, so the cost follows the picture, not the model.

const CROWDED = 100; // visible nodes; beyond it, opening one box closes the others
const LONGEST_TITLE = 46;

/** A tree of items: first the vertices, then the folds that hold them. */
class FoldedGraph {
  constructor({ looks, vertices, folds, parents, losses }) {
    this.losses = losses;
    this.vertices = vertices.map(([look, ...inputs]) => {
      const [kind, title, detail, by, place, code, aliases] = looks[look];
      return { kind, title, detail, by: new Set(by), place, code, aliases, inputs };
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

const PEN = document.createElement("canvas").getContext("2d");

/** In the font that the reader really has. A title counts as bold. */
function widthOf(text, isTitle) {
  PEN.font = `${isTitle ? "700 12px" : "10px"} ${getComputedStyle(byId("graph-view")).fontFamily}`;
  return PEN.measureText(text).width;
}

const headingOf = (fold) => `− ${clipped(shortName(fold), LONGEST_TITLE)}`;

function sizeOf(item) {
  const [title, detail] = item.open ? [headingOf(item), ""] : captions(item);
  return { width: Math.max(widthOf(title, true), widthOf(detail, false)) + 24, height: detail ? 42 : 30 };
}

/** How well an item answers a search, the best lowest: `h.1` means that block before `h.10`. */
function rankOf(item, query) {
  const names = [item.title, ...(item.aliases ?? [])].map((name) => `.${name.toLowerCase()}.`);
  if (names.some((name) => name.endsWith(`.${query}.`))) return 0;
  if (names.some((name) => name.includes(`.${query}.`))) return 1;
  const texts = [...names, item.detail, item.place, item.code];
  return texts.some((text) => text?.toLowerCase().includes(query)) ? 2 : Infinity;
}

function showGraph({ steps: graphs, spots }) {
  const [view, scene, search] = ["graph-view", "graph-scene", "graph-search"].map(byId);
  const camera = new Camera(view, scene);
  const LEGIBLE = 0.7;
  let graph, layout, flagged, matches, matchIndex;
  let subject; // the item that the camera was last aimed at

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
      group.append(svg("text", { class: "title", x: 7, y: 15 }, headingOf(item)));
    } else {
      const [title, detail] = captions(item);
      const middle = { x: width / 2, "text-anchor": "middle" };
      group.append(svg("text", { class: "title", y: 17, ...middle }, title), svg("text", { class: "detail", y: 31, ...middle }, detail));
      // Each loss keeps its own slot of the stripe, so position tells them apart as well as colour.
      const slot = (width - 8) / graph.reaching.length;
      for (const loss of item.by) {
        group.append(svg("rect", { x: 4 + slot * graph.reaching.indexOf(loss), y: height - 6, width: slot, height: 4, style: `fill:${colourOf(loss)}` }));
      }
    }
    group.addEventListener("focus", () => {
      byId("graph-detail").textContent = summaryOf(item);
      if (!group.matches(":focus-visible")) return; // what was clicked must stay under the pointer
      camera.bringIn(box);
      view.scrollIntoView({ block: "nearest" });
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
    subject = undefined;
    camera.centre({ x: layout.width / 2, y: layout.height / 2 }, camera.scaleToFit(layout));
  }

  /** Show everything if it stays legible, or else the item. */
  function aim(item) {
    const box = layout.boxes.get(item);
    if (!box || camera.scaleToFit(layout) >= LEGIBLE) fit();
    else camera.centre(box, Math.max(LEGIBLE, Math.min(1, camera.scaleToFit(box))));
    subject = item;
  }

  function redraw(item) {
    layout = layOut(graph, sizeOf);
    paint();
    aim(item);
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

  const placeOf = ({ vertices }) => vertices.map((id) => graph.items[id]);

  function load(index) {
    graph = new FoldedGraph(graphs[index]);
    const here = spots.filter((spot) => spot?.graph === index);
    [flagged, matches, search.value] = [here.filter(({ fault }) => fault).flatMap(placeOf), [], ""];
    select.selectedIndex = index;
    const hider = graphs[index].hidden_by;
    byId("graph-caution").textContent = hider && `Caution: one node stands for all of ${hider}, so the stripes behind it cannot tell which loss really arrives.`;
    byId("graph-matches").textContent = "";
    const keys = graph.reaching.map((loss) => [colourOf(loss), `gets gradient from ${graph.losses[loss]}`]);
    keys.push(["var(--unreached)", "gets no gradient"]);
    if (here.length) keys.push(["radial-gradient(var(--card) 35%, #e69f00)", "glow: part of a finding"]);
    byId("graph-legend").replaceChildren(...keys.map(([colour, text]) => html("span", {}, swatch(colour), text)));
    redraw();
    view.style.height = `${Math.min(Math.max(layout.height, 420), 860)}px`;
    fit();
  }

  search.oninput = () => {
    const query = search.value.trim().toLowerCase();
    const ranked = query ? [...graph.folds, ...graph.vertices].map((item) => [rankOf(item, query), item]) : [];
    matches = ranked.filter(([rank]) => rank < Infinity).sort(([a], [b]) => a - b).map(([, item]) => item);
    matchIndex = -1;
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
  const select = chooser("graph-step", graphs.map(({ label }) => label), load);

  for (const button of document.querySelectorAll("[data-finding]")) {
    const spot = spots[button.dataset.finding];
    button.onclick = () => {
      load(spot.graph);
      flagged = placeOf(spot);
      reveal(flagged[0]);
      byId("graph").scrollIntoView();
      view.scrollIntoView({ block: "nearest" });
      focusOn(flagged[0]);
    };
  }
  load(spots.find((spot) => spot?.fault)?.graph ?? 0);
  new ResizeObserver(() => aim(subject)).observe(view);
}

if (DATA.graphs.steps.length) showGraph(DATA.graphs);

"use strict";
// Lays out each open fold by itself, innermost first, as one node of the fold around it.
// dagre's own nesting takes seconds for a few dozen nodes, and this takes a fraction of that.

const HEADING = 20;

/** Pulls a fold's ports into one row at each end, so that edges go round the nodes, not behind. */
function alignPorts(level) {
  for (const side of ["in", "out"]) {
    const ports = level.nodes().filter((id) => id.startsWith(side));
    if (ports.length < 2) continue;
    level.setNode(side, { width: 1, height: 1 });
    for (const port of ports) level.setEdge(...(side === "in" ? [side, port] : [port, side]), { weight: 100 });
  }
}

/** Boxes by item, edges with their bends, and the whole size. `sizeOf` measures a label. */
function layOut(graph, sizeOf) {
  const levels = new Map(); // an open fold, or undefined for the top -> its dagre graph
  function level(fold) {
    if (!levels.has(fold)) {
      const options = { nodesep: 20, ranksep: 22, edgesep: 12, marginx: 14, marginy: fold ? 6 : 14 };
      levels.set(fold, new dagre.graphlib.Graph().setGraph(options));
    }
    return levels.get(fold);
  }

  const shown = graph.vertices.map((vertex) => graph.shown(vertex));
  for (const visible of new Set(shown)) {
    for (const item of [...graph.around(visible), visible]) level(item.parent).setNode(item.id, { item, ...sizeOf(item) });
  }

  /** An edge's part in each level that it crosses. It passes a fold's border at a port. */
  function hopsOf(from, to) {
    const [up, down] = [from, to].map((item) => [...graph.around(item), item]);
    const fork = up.findIndex((item, depth) => item !== down[depth]);
    const hops = [
      ...up.slice(fork + 1).reverse().map((item) => [item.parent, item.id, `out${from.id}`]),
      [up[fork].parent, up[fork].id, down[fork].id],
      ...down.slice(fork + 1).map((item) => [item.parent, `in${from.id}`, item.id]),
    ];
    for (const [fold, ...ends] of hops) {
      for (const end of ends) if (!level(fold).hasNode(end)) level(fold).setNode(end, { width: 1, height: 1 });
      level(fold).setEdge(...ends, {});
    }
    return hops;
  }

  const edges = new Map();
  for (const vertex of graph.vertices) {
    for (const input of vertex.inputs) {
      const [from, to] = [shown[input], shown[vertex.id]];
      if (from === to) continue;
      const key = `${from.id} ${to.id}`;
      if (!edges.has(key)) edges.set(key, { from, to, severed: true, hops: hopsOf(from, to) });
      // A merged arrow is dashed only if none of the arrows in it carries gradient.
      edges.get(key).severed &&= [vertex, graph.vertices[input]].some((end) => end.kind === "cut");
    }
  }

  // A fold's id is higher than that of the fold around it.
  const folds = [...levels.keys()].filter(Boolean).sort((a, b) => a.id - b.id);
  for (const fold of [...folds].reverse()) {
    alignPorts(level(fold));
    dagre.layout(level(fold));
    const [inside, box] = [level(fold).graph(), level(fold.parent).node(fold.id)];
    Object.assign(box, { width: Math.max(box.width, inside.width), height: inside.height + HEADING });
  }
  dagre.layout(level(undefined));

  const boxes = new Map();
  function placed(fold, { x, y }) {
    if (!fold) return { x, y };
    const box = boxes.get(fold);
    return { x: box.x - level(fold).graph().width / 2 + x, y: box.y - box.height / 2 + HEADING + y };
  }
  for (const fold of [undefined, ...folds]) {
    for (const node of level(fold).nodes().map((id) => level(fold).node(id))) {
      if (node.item) boxes.set(node.item, { ...node, ...placed(fold, node) });
    }
  }
  const bends = (hops) => hops.flatMap(([fold, ...ends]) => level(fold).edge(...ends).points.slice(1, -1).map((point) => placed(fold, point)));
  const { width, height } = level(undefined).graph();
  return { boxes, width, height, edges: [...edges.values()].map((edge) => ({ ...edge, points: bends(edge.hops) })) };
}

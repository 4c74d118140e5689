// The flame graph, callers on top. Only frames that are wide enough to see exist in the page.

const FRAME_PITCH = 20;

/** Boxes come with each before its children; gives the outermost frame. */
function frameTree(boxes) {
  const path = [];
  for (const [name, colour, depth, start, width] of boxes) {
    path[depth] = { name, colour, depth, start, width, parent: path[depth - 1], children: [] };
    path[depth - 1]?.children.push(path[depth]);
  }
  return path[0];
}

function flameCard(flames) {
  const graph = html("div", { class: "flame", tabindex: 0, role: "application", "aria-label": "Flame graph" });
  const facts = html("div", { class: "facts", "aria-live": "polite" });
  const caption = html("div");
  let root, focus, chosen;

  function choose(frame) {
    if (!frame) return;
    chosen?.node?.classList.remove("chosen");
    (chosen = frame).node?.classList.add("chosen");
    const shares = [["Of all", percent(frame.width / root.width)]];
    if (frame.parent) shares.push(["Of its caller", percent(frame.width / frame.parent.width)]);
    showFacts(facts, frame.name, [["Time", duration(frame.width / 1000)], ...shares]);
  }

  function zoom(frame) {
    focus = frame;
    const perNs = (graph.clientWidth || 1) / focus.width;
    const shown = [focus];
    for (const one of shown) for (const child of one.children) if (child.width * perNs >= 1.5) shown.push(child);
    for (let above = focus.parent; above; above = above.parent) shown.push(above);
    const nodes = shown.map((one) => {
      const share = Math.min(one.width / focus.width, 1);
      const left = one.depth > focus.depth ? (one.start - focus.start) / focus.width : 0;
      const place = { left: `${100 * left}%`, width: `${100 * share}%`, top: `${FRAME_PITCH * one.depth}px` };
      const style = { ...place, background: one.colour, color: textOn(one.colour) };
      const events = { onclick: () => zoom(one), onpointermove: () => one !== chosen && choose(one) };
      return (one.node = html("div", { style, title: one.name, ...events }, one.width * perNs > 30 && one.name));
    });
    graph.style.height = `${FRAME_PITCH * (1 + shown.reduce((deepest, one) => Math.max(deepest, one.depth), 0))}px`;
    graph.replaceChildren();
    filled(graph, {}, nodes);
    choose(focus);
  }

  const switches = flames.map((flame) => button(`${flame.measure} time`, () => open(flame)));
  function open(flame) {
    switches.forEach((one, index) => one.setAttribute("aria-pressed", flames[index] === flame));
    caption.replaceChildren(legend(flame.legend), note(flame.note));
    zoom((root = flame.root ??= frameTree(flame.boxes)));
  }

  const sibling = (step) => chosen.parent?.children[chosen.parent.children.indexOf(chosen) + step];
  const walk = (frame) => (frame && !frame.node?.isConnected ? zoom(frame) : choose(frame));
  onKeys(graph, {
    ArrowUp: () => walk(chosen.parent),
    ArrowDown: () => walk(chosen.children[0]),
    ArrowLeft: () => walk(sibling(-1)),
    ArrowRight: () => walk(sibling(1)),
    Enter: () => zoom(chosen),
    Escape: () => zoom(root),
  });
  open(flames[0]);
  onWidth(graph, () => zoom(focus));
  const keys = html("span", { class: "keys" }, " Keys: arrows choose a frame, Enter zooms, Escape shows all.");
  return html(
    "div",
    { class: "card" },
    note("Width is time over the whole trace. Callers are above what they call, widest first."),
    html("div", { class: "controls" }, switches, button("Show all", () => zoom(root))),
    graph,
    facts,
    caption,
    html("p", { class: "hint" }, "Click a frame to zoom in on it.", keys),
  );
}

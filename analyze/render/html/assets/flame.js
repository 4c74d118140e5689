// The flame graph, callers on top. Only frames that are wide enough to see exist in the page.

const FRAME_PITCH = 20;

/** Boxes come with each before its children; gives the frames in that order, the outermost first. */
function flameFrames(boxes) {
  const path = [];
  return boxes.map(([name, colour, depth, start, width, folded]) => {
    path[depth] = { name, colour, depth, start, width, folded, parent: path[depth - 1], children: [] };
    path[depth - 1]?.children.push(path[depth]);
    return path[depth];
  });
}

/** Marks the frames whose name holds `text`. Gives those inside no other match, so that no time counts twice. */
function outermostMatches(frames, text) {
  for (const frame of frames) {
    frame.isMatch = Boolean(text) && [frame.name, ...frame.folded].some((name) => name.toLowerCase().includes(text));
    frame.isInMatch = Boolean(frame.parent?.isMatch || frame.parent?.isInMatch);
  }
  return frames.filter(({ isMatch, isInMatch }) => isMatch && !isInMatch).sort((a, b) => b.width - a.width);
}

function flameCard(forms) {
  const graph = html("div", { class: "flame", tabindex: 0, role: "application", "aria-label": "Flame graph" });
  const facts = html("div", { class: "facts", "aria-live": "polite" });
  const search = html("input", { type: "search", placeholder: "Search frames", "aria-label": "Search frames" });
  const [about, caption, switches, found] = [html("div"), html("div"), html("span", { class: "switch" }), html("output")];
  let flame, root, focus, chosen, matches, matchPlace;

  function choose(frame) {
    if (!frame) return;
    chosen?.node?.classList.remove("chosen");
    (chosen = frame).node?.classList.add("chosen");
    const shares = [["Of all", percent(frame.width / root.width)]];
    if (frame.parent) shares.push(["Of its caller", percent(frame.width / frame.parent.width)]);
    if (frame.folded.length) shares.push(["Stands for", frame.folded.join(" › ")]);
    showFacts(facts, frame.name, [[`Time ${flame.extent}`, duration(frame.width / 1000)], ...shares]);
  }

  function box(frame, perNs) {
    const share = Math.min(frame.width / focus.width, 1);
    const left = frame.depth > focus.depth ? (frame.start - focus.start) / focus.width : 0;
    const place = { left: `${100 * left}%`, width: `${100 * share}%`, top: `${FRAME_PITCH * frame.depth}px` };
    const isKernel = flame.legend.some(({ colour }) => colour === frame.colour);
    const look = isKernel ? { background: themed(frame.colour), color: textOn(frame.colour) } : { background: ground(frame.colour) };
    const events = { onclick: () => zoom(frame), onpointermove: () => frame !== chosen && choose(frame) };
    const attributes = { class: frame.isMatch ? "match" : undefined, style: { ...place, ...look }, title: frame.name, ...events };
    return (frame.node = html("div", attributes, frame.width * perNs > 30 && frame.name));
  }

  function zoom(frame) {
    focus = frame;
    const perNs = (graph.clientWidth || 1) / focus.width;
    const shown = [focus];
    for (const one of shown) for (const child of one.children) if (child.width * perNs >= 1.5) shown.push(child);
    for (let above = focus.parent; above; above = above.parent) shown.push(above);
    graph.style.height = `${FRAME_PITCH * (1 + shown.reduce((deepest, one) => Math.max(deepest, one.depth), 0))}px`;
    refill(graph, shown.map((one) => box(one, perNs)));
    choose(focus);
  }

  function find() {
    const text = search.value.trim().toLowerCase();
    [matches, matchPlace] = [outermostMatches(flame.frames, text), -1];
    const time = sum(matches.map(({ width }) => width));
    const amount = matches.length ? `: ${duration(time / 1000)}, ${percent(time / root.width)} of all` : "";
    found.value = text && `${counted(matches.length, "frame")} found${amount}`;
    graph.classList.toggle("searched", Boolean(text));
    zoom(focus);
  }

  function open(measure) {
    const flames = chosenForm(forms);
    flame = flames.find((one) => one.measure === measure) ?? flames[0];
    flame.frames ??= flameFrames(flame.boxes);
    root = focus = flame.frames[0];
    for (const one of switches.children) one.setAttribute("aria-pressed", one.value === flame.measure);
    refill(about, note(`Width is time ${flame.extent}. Callers are above what they call, widest first.`));
    refill(caption, legend(flame.legend), note(flame.note));
    find();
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
  search.addEventListener("input", find);
  onKeys(search, { Enter: () => matches.length && zoom(matches[++matchPlace % matches.length]) });
  refill(switches, forms.at(-1).map(({ measure }) => button(`${measure} time`, () => open(measure), { value: measure })));
  extent.watchers.push(() => open(flame.measure));
  open();
  onWidth(graph, () => zoom(focus));
  const keys = " Keys: arrows choose a frame, Enter zooms, Escape shows all. Enter in the search goes to the next match.";
  return html(
    "div",
    { class: "card" },
    about,
    html("div", { class: "controls" }, switches, button("Show all", () => zoom(root)), search, found),
    facts,
    graph,
    caption,
    html("p", { class: "hint" }, "Click a frame to zoom in on it.", html("span", { class: "keys" }, keys)),
  );
}

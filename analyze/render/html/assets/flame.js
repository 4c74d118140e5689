// The flame graph, callers on top. Only frames that are wide enough to see exist in the page.

const FRAME_PITCH = 20;
const NO_KERNELS = [];

/** Boxes come with each before its children; gives the frames in that order, the outermost first. */
function flameFrames({ boxes, kernels }) {
  const [path, fullNames] = [[], new Map(kernels)];
  const frames = boxes.map(([name, colour, depth, start, width, folded]) => {
    path[depth] = { name, colour, depth, start, width, folded, parent: path[depth - 1], children: [] };
    path[depth - 1]?.children.push(path[depth]);
    return path[depth];
  });
  for (const frame of frames) frame.kernels = (!frame.children.length && fullNames.get(frame.name)) || NO_KERNELS;
  return frames;
}

/** Marks the frames whose name holds `text`. Gives those inside no other match, so that no time counts twice. */
function outermostMatches(frames, text) {
  const holds = (name) => Boolean(text) && name.toLowerCase().includes(text);
  const matching = new Map(); // thousands of frames share a list of kernels, whose names are long
  for (const frame of frames) {
    const { kernels } = frame;
    if (!matching.has(kernels)) matching.set(kernels, kernels.filter((names) => names.some(holds)).length);
    const isNamed = holds(frame.name) || frame.folded.some(holds);
    frame.isMatch = isNamed || matching.get(kernels) > 0;
    frame.isPartMatch = !isNamed && matching.get(kernels) < kernels.length; // its time may be of other kernels
    frame.isInMatch = Boolean(frame.parent?.isMatch || frame.parent?.isInMatch);
  }
  return frames.filter(({ isMatch, isInMatch }) => isMatch && !isInMatch).sort((a, b) => b.width - a.width);
}

/** A module's path without that of the module above it, which is all that a narrow box would show. */
const ownName = ({ name, parent }) => (parent && name.startsWith(`${parent.name}.`) ? name.slice(parent.name.length + 1) : name);

/** The frame under `root` with the same callers and name as one of another graph, or else its nearest caller. */
function counterpart(frame, root) {
  if (!frame.parent) return root;
  const caller = counterpart(frame.parent, root);
  return (caller.depth === frame.depth - 1 && caller.children.find(({ name }) => name === frame.name)) || caller;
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
    if (frame.kernels.length > 1) shares.push(["Short for", `any of ${counted(frame.kernels.length, "kernel")}`]);
    else if (frame.kernels.length && frame.kernels[0][0] !== frame.name) shares.push(["Short for", frame.kernels[0][0]]);
    showFacts(facts, frame.name, [[`Time ${flame.extent}`, duration(frame.width / 1000)], ...shares]);
  }

  function box(frame, perNs) {
    const share = Math.min(frame.width / focus.width, 1);
    const left = frame.depth > focus.depth ? (frame.start - focus.start) / focus.width : 0;
    const place = { left: `${100 * left}%`, width: `${100 * share}%`, top: `${FRAME_PITCH * frame.depth}px` };
    const isKernel = flame.legend.some(({ colour }) => colour === frame.colour);
    const look = isKernel ? { background: themed(frame.colour), color: textOn(frame.colour) } : { background: ground(frame.colour) };
    const events = { onclick: () => zoom(frame), onpointermove: () => frame !== chosen && choose(frame) };
    const isDim = search.value.trim() && !frame.isInMatch && (frame !== focus || frame === root);
    const attributes = { class: frame.isMatch ? "match" : isDim ? "dim" : undefined, style: { ...place, ...look }, title: frame.name, ...events };
    return (frame.node = html("div", attributes, frame.width * perNs > 30 && (frame === focus ? frame.name : ownName(frame))));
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
    const isBound = matches.some(({ isPartMatch }) => isPartMatch);
    const amount = `: ${isBound ? "at most " : ""}${duration(time / 1000)}, ${percent(time / root.width)} of all`;
    const reason = isBound ? " (other kernels have the same short name)" : "";
    found.value = text && `${counted(matches.length, "frame")} found${matches.length ? amount + reason : ""}`;
    zoom(focus);
  }

  /** On all frames, or zoomed to what stands for a frame of the graph before. */
  function open(measure, zoomedTo) {
    const flames = chosenForm(forms);
    flame = flames.find((one) => one.measure === measure) ?? flames[0];
    flame.frames ??= flameFrames(flame);
    root = flame.frames[0];
    focus = zoomedTo ? counterpart(zoomedTo, root) : root;
    for (const one of switches.children) one.setAttribute("aria-pressed", one.value === flame.measure);
    refill(about, note(`Width is time ${flame.extent}. Callers are above what they call, widest first.`));
    refill(caption, legend(flame.legend), note(flame.note));
    find();
  }

  const sibling = (step) => chosen.parent?.children[chosen.parent.children.indexOf(chosen) + step];
  const scrollToChosen = () => chosen.node.scrollIntoView({ block: "nearest" }); // a graph can be taller than the window
  const walk = (frame) => {
    if (frame && !frame.node?.isConnected) zoom(frame);
    else choose(frame);
    scrollToChosen();
  };
  const nextMatch = () => {
    if (!matches.length) return;
    zoom(matches[++matchPlace % matches.length]);
    scrollToChosen();
  };
  onKeys(graph, {
    ArrowUp: () => walk(chosen.parent),
    ArrowDown: () => walk(chosen.children[0]),
    ArrowLeft: () => walk(sibling(-1)),
    ArrowRight: () => walk(sibling(1)),
    Enter: () => zoom(chosen),
    Escape: () => zoom(root),
  });
  search.addEventListener("input", find);
  onKeys(search, { Enter: nextMatch });
  refill(switches, forms.at(-1).map(({ measure }) => button(`${measure} time`, () => open(measure), { value: measure })));
  extent.watchers.push(() => open(flame.measure, focus));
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

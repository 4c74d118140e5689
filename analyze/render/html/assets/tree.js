// The module tree. Only the rows of open modules exist, so a model of any size opens at once.

const FIRST_TREE_ROWS = 24;

function treeCard(forms) {
  const unfolded = new Set(); // of paths, so that it outlasts the switch between per step and whole trace
  const card = html("div", { class: "card" });
  const show = () => refill(card, treeView(chosenForm(forms), unfolded));
  unfoldFirstLevels(rootsOf(chosenForm(forms).nodes), unfolded);
  if (forms.length > 1) extent.watchers.push(() => keepingScroll(card, show));
  show();
  return card;
}

/** Also gives each node its children. */
function rootsOf(nodes) {
  const roots = [];
  for (const node of nodes) node.children = [];
  for (const node of nodes) (node.parent === null ? roots : nodes[node.parent].children).push(node);
  return roots;
}

/** Whole levels while the tree stays short, and always past a level that is little more than a wrapper. */
function unfoldFirstLevels(roots, unfolded) {
  for (let level = roots, shown = roots.length; level.length; ) {
    const below = level.flatMap((node) => node.children);
    if (shown > 3 && shown + below.length > FIRST_TREE_ROWS) break;
    for (const node of level) unfolded.add(node.path);
    [level, shown] = [below, shown + below.length];
  }
}

function treeView({ nodes, phases, rest, whole, hasMemory, note: words }, unfolded) {
  const roots = rootsOf(nodes);
  const longest = roots.reduce((most, node) => Math.max(most, node.total), 0) || 1;
  const body = html("tbody");
  const withShare = (time) => [duration(time), percent(time / (whole || 1))];

  function rowsOf(node, depth) {
    const toggle = () => {
      if (!unfolded.delete(node.path)) unfolded.add(node.path);
      render();
      node.control.focus();
    };
    node.control = node.children.length
      ? button(node.name, toggle, { class: "fold", "aria-expanded": unfolded.has(node.path) })
      : html("span", { class: "leaf" }, node.name);
    const times = [...node.phases, node.total - sum(node.phases)];
    const segments = times.map((time, index) =>
      html("i", { style: { width: `${(100 * Math.max(time, 0)) / longest}%`, background: themed(phases[index]?.colour ?? rest) } }),
    );
    const figures = [...withShare(node.total), ...node.phases.map(duration), ...withShare(node.self)];
    if (hasMemory) figures.push(node.atPeak);
    const cells = figures.map((text) => html("td", { class: "number" }, text));
    cells.splice(2, 0, html("td", {}, html("div", { class: "bar" }, segments)));
    const head = { scope: "row", class: "name", title: node.path, style: { paddingLeft: `${4 + 16 * depth}px` } };
    const row = html("tr", {}, html("th", head, node.control, html("small", {}, node.category)), cells);
    return [row, unfolded.has(node.path) ? node.children.map((child) => rowsOf(child, depth + 1)) : []];
  }

  const render = () => refill(body, roots.map((root) => rowsOf(root, 0)));

  function openAll(isOpen) {
    unfolded.clear();
    if (isOpen) for (const node of nodes) unfolded.add(node.path);
    render();
  }

  render();
  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  const titles = ["Total", "Total share", "By phase", ...phases.map(({ name }) => capital(name)), "Self", "Self share"];
  if (hasMemory) titles.push("At peak");
  const headers = titles.map((text) => html("th", { scope: "col", class: text === "By phase" ? undefined : "number" }, text));
  const table = html("table", { class: "tree" }, html("thead", {}, html("tr", {}, html("th", { scope: "col", class: "name" }, "Module"), headers)), body);
  return [
    note(`${words} Total includes the modules inside a module, and self does not.`),
    html(
      "div",
      { class: "controls" },
      button("Unfold all", () => openAll(true)),
      button("Fold all", () => openAll(false)),
      legend([...phases, { name: "other phases", colour: rest }]),
    ),
    html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Module tree" }, table),
  ];
}

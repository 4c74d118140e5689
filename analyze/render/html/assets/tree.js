// The module tree. Only the rows of open modules exist, so a model of any size opens at once.

const FIRST_TREE_ROWS = 24;

function treeCard({ nodes, phases, rest, whole, note: words }) {
  const roots = [];
  for (const node of nodes) node.children = [];
  for (const node of nodes) (node.parent === null ? roots : nodes[node.parent].children).push(node);
  const longest = roots.reduce((most, node) => Math.max(most, node.total), 0) || 1;
  const body = html("tbody");

  function rowsOf(node, depth) {
    const toggle = () => {
      node.isOpen = !node.isOpen;
      render();
      node.control.focus();
    };
    node.control = node.children.length
      ? button(node.name, toggle, { class: "fold", "aria-expanded": Boolean(node.isOpen) })
      : html("span", { class: "leaf" }, node.name);
    const times = [...node.phases, node.total - sum(node.phases)];
    const segments = times.map((time, index) =>
      html("i", { style: { width: `${(100 * Math.max(time, 0)) / longest}%`, background: phases[index]?.colour ?? rest } }),
    );
    const figures = [duration(node.total), percent(node.total / (whole || 1)), ...[node.self, ...node.phases].map(duration)];
    const cells = figures.map((text) => html("td", { class: "number" }, text));
    cells.splice(2, 0, html("td", {}, html("div", { class: "bar" }, segments)));
    const head = { scope: "row", title: node.path, style: { paddingLeft: `${4 + 16 * depth}px` } };
    const row = html("tr", {}, html("th", head, node.control, html("small", {}, node.category)), cells);
    return [row, node.isOpen ? node.children.map((child) => rowsOf(child, depth + 1)) : []];
  }

  function render() {
    body.replaceChildren();
    filled(body, {}, roots.map((root) => rowsOf(root, 0)));
  }

  function openAll(isOpen) {
    for (const node of nodes) node.isOpen = isOpen;
    render();
  }

  // Open whole levels while the tree stays short, and always past a level that is little more than a wrapper.
  for (let level = roots, shown = roots.length; level.length; ) {
    const below = level.flatMap((node) => node.children);
    if (shown > 3 && shown + below.length > FIRST_TREE_ROWS) break;
    for (const node of level) node.isOpen = true;
    [level, shown] = [below, shown + below.length];
  }
  render();
  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  const headers = ["Total", "Share", "By phase", "Self", ...phases.map(({ name }) => capital(name))].map((text) =>
    html("th", { scope: "col", class: text === "By phase" ? undefined : "number" }, text),
  );
  const table = html("table", { class: "tree" }, html("thead", {}, html("tr", {}, html("th", { scope: "col" }, "Module"), headers)), body);
  return html(
    "div",
    { class: "card" },
    note(words),
    html(
      "div",
      { class: "controls" },
      button("Unfold all", () => openAll(true)),
      button("Fold all", () => openAll(false)),
      legend([...phases, { name: "other phases", colour: rest }]),
    ),
    html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Module tree" }, table),
  );
}

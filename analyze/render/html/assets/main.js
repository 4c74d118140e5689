// Unpack the data and put the page together.

async function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function addSection(id, title, ...content) {
  document.querySelector("main").append(html("section", { id }, html("h2", {}, title), content));
  document.getElementById("links").append(html("a", { href: `#${id}` }, title));
}

/** An address is an element's id. That of a table may go on with a slash and the code of a finding. */
function reveal(hash) {
  const [id, code] = hash.slice(1).split("/");
  const card = cards.find(({ node }) => node.id === id);
  card?.open(code);
  card?.summary.focus({ preventScroll: true });
  document.getElementById(id)?.scrollIntoView();
}

/** What scrolls into view, or sticks, must end up below the links. */
function followNavHeight() {
  const nav = document.querySelector("nav");
  const measure = () => document.documentElement.style.setProperty("--nav-height", `${nav.offsetHeight}px`);
  measure();
  new ResizeObserver(measure).observe(nav);
}

const data = await unpacked(document.getElementById("data").textContent);
const cards = data.tables.map((table) => new TableCard(table, data.tables.length === 1));
if (data.charts.length) {
  addSection("plots", "Plots", html("div", { class: "plots" }, data.charts.map((entry) => plotCard(entry, data.heat))));
}
if (data.timeline) addSection("timeline", "Timeline", timelineCard(data.timeline));
if (data.trees.length) addSection("modules", "Modules", treeCard(data.trees));
if (data.flames.length) addSection("flame", "Flame graph", flameCard(data.flames));
const tableNote = note(
  "A dash is unknown; (none) is work that belongs to none. Empty tables, and columns of only zeros and dashes, are left out. " +
    "CSV files have every column, with times in µs and shares as fractions.",
);
addSection("tables", "Tables", tableNote, cards.map(({ node }) => node));
if (data.tables.some(({ forms }) => forms.length > 1)) document.getElementById("links").append(extentSwitch());
document.getElementById("status").remove();
followNavHeight();
redrawAll();
reveal(location.hash);
prepareForPrinting(cards);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
addEventListener("hashchange", () => reveal(location.hash));
document.addEventListener("click", (event) => {
  if (!event.target.matches("a[href^='#']")) return;
  event.preventDefault();
  const { hash, dataset } = event.target;
  const address = dataset.finding ? `${hash}/${dataset.finding}` : hash;
  // Following the same link twice changes no hash.
  if (address === location.hash) reveal(address);
  else location.hash = address;
});

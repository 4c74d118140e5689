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

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.matches("details")) {
    target.open = true;
    target.querySelector("summary").focus({ preventScroll: true });
  }
  target?.scrollIntoView();
}

const data = await unpacked(document.getElementById("data").textContent);
if (data.charts.length) {
  addSection("plots", "Plots", html("div", { class: "plots" }, data.charts.map((entry) => plotCard(entry, data.heat))));
}
if (data.timeline) addSection("timeline", "Timeline", timelineCard(data.timeline));
if (data.tree) addSection("modules", "Modules", treeCard(data.tree));
if (data.flames.length) addSection("flame", "Flame graph", flameCard(data.flames));
const tableNote = note("A dash is unknown; (none) is work that belongs to none. CSV files have times in µs and shares as fractions.");
addSection("tables", "Tables", tableNote, data.tables.map((table) => tableCard(table, data.tables.length === 1)));
document.getElementById("status").remove();
for (const redraw of redraws) redraw();
reveal(location.hash);
addEventListener("hashchange", () => reveal(location.hash));
document.addEventListener("click", (event) => {
  // Following the same link twice changes no hash.
  if (!event.target.matches("a") || event.target.hash !== location.hash) return;
  event.preventDefault();
  reveal(location.hash);
});

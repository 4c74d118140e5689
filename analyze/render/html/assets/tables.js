// Sortable, filterable tables. Each is built when it is first opened, and grows a page of rows at a time.

const PAGE_ROWS = 100;
const LONG_TEXT = 30; // characters
const collator = new Intl.Collator("en", { numeric: true });

function download(table) {
  const href = URL.createObjectURL(new Blob([table.csv], { type: "text/csv" }));
  html("a", { href, download: `${table.name}${table.held < table.total ? `_first_${table.held}` : ""}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Unknown values go last, whichever way the sort runs. */
function comparing({ values, texts }, direction) {
  if (!values) return (a, b) => direction * collator.compare(texts[a], texts[b]);
  return (a, b) => (values[a] === null) - (values[b] === null) || direction * (values[a] - values[b]);
}

function tableView(table) {
  const { columns } = table;
  const everyRow = columns[0].texts.map((_, row) => row);
  const searched = everyRow.map((row) => columns.map(({ texts }) => texts[row]).join("\n").toLowerCase());
  const [body, count] = [html("tbody"), html("output")];
  const filter = html("input", { type: "search", placeholder: "Filter rows", "aria-label": `Filter ${table.title}` });
  const more = button("Show more", () => extend());
  let [order, matches] = [everyRow, everyRow];

  function cell({ texts, values }, row) {
    if (values) return html("td", { class: "number", title: values[row] ?? undefined }, texts[row]);
    if (texts[row].length <= LONG_TEXT) return html("td", {}, texts[row]);
    return html("td", { class: "long", title: texts[row] }, html("div", {}, texts[row]));
  }

  function extend() {
    const next = matches.slice(body.rows.length, body.rows.length + PAGE_ROWS);
    body.append(...next.map((row) => html("tr", {}, columns.map((column) => cell(column, row)))));
    more.hidden = body.rows.length === matches.length;
    const matching = matches.length < everyRow.length ? ` that match, of ${exact(everyRow.length)}` : "";
    count.value = `${more.hidden ? "" : `${exact(body.rows.length)} of `}${counted(matches.length, "row")}${matching}`;
  }

  function refresh() {
    const words = filter.value.toLowerCase().split(/\s+/);
    matches = order.filter((row) => words.every((word) => searched[row].includes(word)));
    body.replaceChildren();
    extend();
  }

  const headers = columns.map((column) => {
    const sort = () => {
      const current = head.getAttribute("aria-sort");
      const descends = current ? current === "ascending" : Boolean(column.values);
      for (const other of headers) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", descends ? "descending" : "ascending");
      order = [...everyRow].sort(comparing(column, descends ? -1 : 1));
      refresh();
    };
    const head = html("th", { scope: "col", class: column.values ? "number" : undefined }, button(column.header, sort, { title: column.about }));
    return head;
  });
  filter.addEventListener("input", refresh);
  refresh();
  const grid = html("table", {}, html("thead", {}, html("tr", {}, headers)), body);
  const toggleWrap = () => wrap.setAttribute("aria-pressed", grid.classList.toggle("wrapped"));
  const wrap = button("Wrap long text", toggleWrap, { "aria-pressed": false });
  wrap.hidden = !columns.some(({ texts }) => texts.some((text) => text.length > LONG_TEXT));
  if (everyRow.length <= 10 || columns.length <= 3) toggleWrap();
  return [
    html("div", { class: "controls" }, filter, button("Download CSV", () => download(table)), wrap, more, count),
    html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": table.title }, grid),
  ];
}

function definitions(columns) {
  const entries = columns
    .filter(({ about }) => about)
    .map(({ header, name, about }) => [html("dt", {}, header, html("code", {}, name)), html("dd", {}, about)]);
  return entries.length > 0 && html("details", { class: "definitions" }, html("summary", {}, "What the columns mean"), html("dl", {}, entries));
}

function tableCard(table, isOpen) {
  const size = html("span", {}, table.total ? counted(table.total, "row") : "empty");
  const summary = html("summary", {}, html("b", {}, table.title), html("code", {}, table.name), size);
  const card = html("details", { id: `table-${table.name}`, class: "table", open: isOpen ? "" : undefined }, summary);
  const build = () => {
    const rows = table.total ? tableView(table) : html("p", {}, "This report has no such rows.");
    card.append(html("div", {}, note(table.about), table.note && html("p", { class: "warning" }, table.note), rows, definitions(table.columns)));
  };
  card.addEventListener("toggle", build, { once: true });
  return card;
}

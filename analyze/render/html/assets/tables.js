// Sortable, filterable tables. Each is built when it is first opened, and grows a page of rows at a time.

const PAGE_ROWS = 100;
const LONG_TEXT = 30; // characters
const BYTE_ORDER_MARK = "\uFEFF"; // without it, Excel does not read a CSV file as UTF-8
const collator = new Intl.Collator("en", { numeric: true });

function download(sheet, rows) {
  const records = [sheet.csv[0], ...rows.map((row) => sheet.csv[row + 1])];
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, records.join("\n"), "\n"], { type: "text/csv" }));
  html("a", { href, download: `${sheet.file}${sheet.held < sheet.total ? `_first_${sheet.held}` : ""}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Unknown values go last, whichever way the sort runs. */
function comparing({ values, texts }, direction) {
  if (!values) return (a, b) => direction * collator.compare(texts[a], texts[b]);
  return (a, b) => (values[a] === null) - (values[b] === null) || direction * (values[a] - values[b]);
}

/** The rows that the filter leaves, in the chosen order. */
function matchingRows(sheet, { filter, sortedBy, descends }) {
  const { columns } = sheet;
  const words = filter.toLowerCase().split(/\s+/);
  sheet.searched ??= columns[0].texts.map((_, row) => columns.map(({ texts }) => texts[row]).join("\n").toLowerCase());
  const rows = [...sheet.searched.keys()].filter((row) => words.every((word) => sheet.searched[row].includes(word)));
  const column = columns.find(({ name }) => name === sortedBy);
  return column ? rows.sort(comparing(column, descends ? -1 : 1)) : rows;
}

function columnClasses(sheet, column) {
  const classes = {
    number: column.values,
    name: column === sheet.columns[sheet.nameColumn],
    deciding: sheet.deciding?.includes(column.name),
  };
  return Object.keys(classes).filter((name) => classes[name]).join(" ");
}

function tableRow(sheet, columns, row) {
  const cells = columns.map((column) => {
    const [text, classes] = [column.texts[row], columnClasses(sheet, column)];
    const content = column.isProse ? prose(text) : text;
    if (column.values || text.length <= LONG_TEXT) return html("td", { class: classes, title: column.values?.[row] ?? undefined }, content);
    return html("td", { class: `${classes} long`, title: text }, html("div", {}, content));
  });
  return html("tr", sheet.marked.includes(row) ? { class: "marked", title: "A straggler" } : {}, cells);
}

/** `choice` holds the filter and the order, which outlast a change of sheet. */
function tableView(sheet, choice) {
  const { columns } = sheet;
  const [body, count] = [html("tbody"), html("output")];
  const filter = html("input", { type: "search", placeholder: "Filter rows", "aria-label": `Filter ${sheet.title}`, value: choice.filter });
  const more = button("Show more", () => extend());
  let matches;

  function extend() {
    body.append(...matches.slice(body.rows.length, body.rows.length + PAGE_ROWS).map((row) => tableRow(sheet, columns, row)));
    more.hidden = body.rows.length === matches.length;
    const matching = matches.length < sheet.held ? ` that match, of ${exact(sheet.held)}` : "";
    count.value = `${more.hidden ? "" : `${exact(body.rows.length)} of `}${counted(matches.length, "row")}${matching}`;
  }

  function refresh() {
    matches = matchingRows(sheet, choice);
    headers.forEach((head, place) => {
      if (columns[place].name === choice.sortedBy) head.setAttribute("aria-sort", choice.descends ? "descending" : "ascending");
      else head.removeAttribute("aria-sort");
    });
    body.replaceChildren();
    extend();
  }

  const headers = columns.map((column) => {
    const sort = () => {
      choice.descends = choice.sortedBy === column.name ? !choice.descends : Boolean(column.values);
      choice.sortedBy = column.name;
      refresh();
    };
    return html("th", { scope: "col", class: columnClasses(sheet, column) }, button(column.header, sort, { title: column.about }));
  });
  filter.addEventListener("input", () => {
    choice.filter = filter.value;
    refresh();
  });
  refresh();
  const grid = html("table", {}, html("thead", {}, html("tr", {}, headers)), body);
  const toggleWrap = () => wrap.setAttribute("aria-pressed", grid.classList.toggle("wrapped"));
  const wrap = button("Wrap long text", toggleWrap, { "aria-pressed": false });
  wrap.hidden = !columns.some(({ texts }) => texts.some((text) => text.length > LONG_TEXT));
  const hasFullNames = columns.some(({ name }) => name === "name"); // a kernel's takes ten lines
  if ((sheet.held <= 10 && !hasFullNames) || columns.length <= 3) toggleWrap();
  const save = button("Download CSV", () => download(sheet, matches), { title: "The rows that match the filter, in this order" });
  return [
    html("div", { class: "controls" }, filter, save, wrap, more, count),
    html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": sheet.title }, grid),
  ];
}

function definitions(columns) {
  const entries = columns
    .filter(({ about }) => about)
    .map(({ header, name, about }) => [html("dt", {}, header, html("code", {}, name)), html("dd", {}, prose(about))]);
  return entries.length > 0 && html("details", { class: "definitions" }, html("summary", {}, "What the columns mean"), html("dl", {}, entries));
}

class TableCard {
  constructor(table, isOpen) {
    Object.assign(this, { table, evidence: null, choice: { filter: "" }, summary: html("summary"), body: null });
    this.node = html("details", { id: `table-${table.name}`, class: "table", ontoggle: () => this.build() }, this.summary);
    if (table.forms.length > 1) extent.watchers.push(() => this.render());
    this.render();
    if (isOpen) this.open();
  }

  get sheet() {
    return chosenForm((this.evidence ?? this.table).forms);
  }

  /** On the evidence of a finding, or with no code on all rows. */
  open(code) {
    const evidence = this.table.evidence[code] ?? null;
    if (evidence !== this.evidence) {
      Object.assign(this, { evidence, choice: { filter: "" } });
      this.render();
    }
    this.node.open = true;
    this.build(); // now, since the toggle event comes too late for a scroll to the table
  }

  build() {
    if (this.body) return;
    this.node.append((this.body = html("div")));
    this.render();
  }

  render() {
    const { table, sheet } = this;
    const { title, held, total } = chosenForm(table.forms);
    const size = `${held < total ? `first ${exact(held)} of ` : ""}${total ? counted(total, "row") : "empty"}`;
    refill(this.summary, html("b", {}, title), html("code", {}, table.name), html("span", {}, size));
    if (!this.body) return;
    const rows = sheet.total ? tableView(sheet, this.choice) : html("p", {}, "This report has no such rows.");
    const trimmed = sheet.note && html("p", { class: "warning" }, sheet.note);
    refill(this.body, note(table.about), this.evidence && this.banner(), trimmed, rows, definitions(sheet.columns));
  }

  banner() {
    const { total, remark } = this.sheet;
    const showAll = button("Show the whole table", () => this.open());
    const words = [`${counted(total, "row")} of evidence for `, html("b", {}, this.evidence.title), `. ${remark}`];
    return html("div", { class: "evidence" }, html("p", {}, words), html("div", { class: "controls" }, showAll));
  }
}

// Sortable, filterable tables. Each is built when it is first opened, and grows a page of rows at a time.

const PAGE_ROWS = 100;
const LONG_TEXT = 22; // characters; more would take over half of a phone's table
const BYTE_ORDER_MARK = "\uFEFF"; // without it, Excel does not read a CSV file as UTF-8
const collator = new Intl.Collator("en", { numeric: true });

function download(sheet, rows) {
  const records = [sheet.csv[0], ...rows.map((row) => sheet.csv[row + 1])];
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, records.join("\n"), "\n"], { type: "text/csv" }));
  html("a", { href, download: `${sheet.file}${sheet.held < sheet.total ? `_${sheet.which}_${sheet.held}` : ""}.csv` }).click();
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
    name: sheet.columns.indexOf(column) < sheet.nameColumns,
    deciding: sheet.deciding?.includes(column.name),
  };
  return Object.keys(classes).filter((name) => classes[name]).join(" ");
}

/** A long path is cut at its start, by the direction of its box, since that is where its neighbours are the same. */
function cellText(column, row) {
  const text = column.texts[row];
  const content = column.isProse ? prose(text) : text;
  if (column.values || text.length <= LONG_TEXT) return content;
  return html("div", { class: column.isPath ? "long path" : "long", title: text }, html("span", { dir: "ltr" }, content));
}

/** A phone has room to pin one column, so there the first cell shows the rest of the row's name too. */
const restOfName = (sheet, column, textOf) =>
  column === sheet.columns[0] && sheet.columns.slice(1, sheet.nameColumns).map((other) => html("div", { class: "rest-of-name" }, textOf(other)));

function tableRow(sheet, columns, row) {
  const cells = columns.map((column) => {
    const attributes = { class: columnClasses(sheet, column), title: column.values?.[row] ?? undefined };
    return html("td", attributes, cellText(column, row), restOfName(sheet, column, (other) => cellText(other, row)));
  });
  return html("tr", sheet.marked.includes(row) ? { class: "marked", title: "A straggler" } : {}, cells);
}

/** Each name column sticks where those before it end. */
function pinNames(grid, headers) {
  const observer = new ResizeObserver(() => {
    let left = 0;
    headers.forEach((head, place) => {
      grid.style.setProperty(`--pin-${place}`, `${left}px`);
      left += head.getBoundingClientRect().width;
    });
  });
  for (const head of headers) observer.observe(head);
  grid.style.setProperty("--names", headers.length);
}

/** `choice` holds the filter, the order, the wrapping and the number of rows shown, which outlast a change of sheet. */
function tableView(sheet, choice) {
  const { columns } = sheet;
  const [body, count] = [html("tbody"), html("output")];
  const filter = html("input", { type: "search", placeholder: "Filter rows", "aria-label": `Filter ${sheet.title}`, value: choice.filter });
  const more = button("Show more", () => {
    choice.length += PAGE_ROWS;
    extend();
    if (more.hidden) box.focus(); // or the focus would go back to the top of the page
  });
  let matches;

  function extend() {
    body.append(...matches.slice(body.rows.length, choice.length).map((row) => tableRow(sheet, columns, row)));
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
      Object.assign(choice, { sortedBy: column.name, length: PAGE_ROWS });
      refresh();
    };
    const words = [button(column.header, sort, { title: column.about }), restOfName(sheet, column, ({ header }) => header)];
    return html("th", { scope: "col", class: columnClasses(sheet, column) }, words);
  });
  filter.addEventListener("input", () => {
    Object.assign(choice, { filter: filter.value, length: PAGE_ROWS });
    refresh();
  });
  refresh();
  const grid = html("table", {}, html("thead", {}, html("tr", {}, headers)), body);
  const box = html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": sheet.title }, grid);
  pinNames(grid, headers.slice(0, sheet.nameColumns));
  const setWrapped = (isWrapped) => wrap.setAttribute("aria-pressed", grid.classList.toggle("wrapped", isWrapped));
  const wrap = button("Wrap long text", () => setWrapped((choice.isWrapped = !grid.classList.contains("wrapped"))));
  wrap.hidden = !columns.some(({ texts }) => texts.some((text) => text.length > LONG_TEXT));
  const isTall = columns.some(({ name }) => name === "name" || name === "call_stack"); // these take ten lines or more
  setWrapped(choice.isWrapped ?? (!isTall && (sheet.held <= 10 || columns.length <= 3)));
  const save = button("Download CSV", () => download(sheet, matches), { title: "The rows that match the filter, in this order" });
  return [html("div", { class: "controls" }, filter, save, wrap, more, count), box];
}

function definitions(columns) {
  const entries = columns
    .filter(({ about }) => about)
    .map(({ header, name, about }) => [html("dt", {}, header, html("code", {}, name)), html("dd", {}, prose(about))]);
  return entries.length > 0 && html("details", { class: "definitions" }, html("summary", {}, "What the columns mean"), html("dl", {}, entries));
}

const freshChoice = () => ({ filter: "", length: PAGE_ROWS });

class TableCard {
  constructor(table, isOpen) {
    Object.assign(this, { table, evidence: null, choice: freshChoice(), summary: html("summary"), body: null });
    this.node = html("details", { id: `table-${table.name}`, class: "table", ontoggle: () => this.build() }, this.summary);
    if (table.forms.length > 1) extent.watchers.push(() => keepingScroll(this.node, () => this.render()));
    this.render();
    if (isOpen) this.open();
  }

  get sheet() {
    return chosenForm((this.evidence ?? this.table).forms);
  }

  /** On the evidence of a finding, or with no code on all rows. A filter from before would hide some of them. */
  open(code) {
    Object.assign(this, { evidence: this.table.evidence[code] ?? null, choice: freshChoice() });
    this.render();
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
    const { title, which, held, total } = chosenForm(table.forms);
    const size = `${held < total ? `${which} ${exact(held)} of ` : ""}${total ? counted(total, "row") : "empty"}`;
    refill(this.summary, html("b", {}, title), html("code", {}, table.name), html("span", {}, size));
    if (!this.body) return;
    const rows = sheet.total ? tableView(sheet, this.choice) : html("p", {}, "This report has no such rows.");
    const trimmed = sheet.note && html("p", { class: "warning" }, prose(sheet.note));
    refill(this.body, note(table.about), this.evidence && this.banner(), trimmed, rows, definitions(sheet.columns));
  }

  banner() {
    const { total, remark } = this.sheet;
    const showAll = button("Show the whole table", () => {
      this.open();
      this.summary.focus(); // this button is gone
    });
    const words = [`${counted(total, "row")} of evidence for `, html("b", {}, this.evidence.title), `. ${remark}`];
    return html("div", { class: "evidence" }, html("p", {}, words), html("div", { class: "controls" }, showAll));
  }
}

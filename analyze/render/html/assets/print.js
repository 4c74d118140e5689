// Paper cannot scroll. So charts are drawn again at its width, and an open table is set whole, some columns at a time.

const PAPER_WIDTH = 660; // pixels inside a card, on A4 or Letter with ordinary margins
const PRINTED_TYPE = 10 / 12; // page.css prints tables in 10px, and textWidth measures 12px
const CELL_PADDING = 9;
const WIDEST_PRINTED_COLUMN = 230; // longer text wraps
const WIDEST_PART_OF_NAME = 160; // where several columns name a row

function printedWidth({ header, texts }, limit = WIDEST_PRINTED_COLUMN) {
  const widest = [...header.split(" "), ...new Set(texts)].reduce((most, text) => Math.max(most, textWidth(text)), 0);
  return Math.min(widest * PRINTED_TYPE * 1.1 + CELL_PADDING, limit); // a tenth more, for bold headers
}

/** Groups of columns that fit the paper. Each starts with the name columns. */
function columnGroups({ columns, nameColumns }) {
  const names = columns.slice(0, nameColumns);
  const room = PAPER_WIDTH - sum(names.map((name) => printedWidth(name, nameColumns > 1 ? WIDEST_PART_OF_NAME : undefined)));
  const groups = [[...names]];
  let used = 0;
  for (const column of columns.slice(nameColumns)) {
    const width = printedWidth(column);
    if (used && used + width > room) {
      groups.push([...names]);
      used = 0;
    }
    groups.at(-1).push(column);
    used += width;
  }
  return groups;
}

function printedTable({ sheet, choice }) {
  const [rows, groups] = [matchingRows(sheet, choice), columnGroups(sheet)];
  const filtered = rows.length < sheet.held && note(`${counted(rows.length, "row")} of ${exact(sheet.held)} match “${choice.filter}”.`);
  const parts = groups.map((columns, index) => {
    const head = html("tr", {}, columns.map((column) => html("th", { class: columnClasses(sheet, column) }, column.header)));
    const caption = groups.length > 1 && html("caption", {}, `Columns, part ${index + 1} of ${groups.length}`);
    return html("table", { class: "wrapped" }, caption, html("thead", {}, head), html("tbody", {}, rows.map((row) => tableRow(sheet, columns, row))));
  });
  return html("div", { class: "printed" }, filtered, parts);
}

function prepareForPrinting(cards) {
  const setPrinting = (isPrinting) => {
    document.documentElement.classList.toggle("printing", isPrinting);
    for (const copy of document.querySelectorAll(".printed")) copy.remove();
    for (const card of cards.filter(({ node, sheet }) => isPrinting && node.open && sheet.total)) {
      card.build();
      card.body.querySelector(".scroll").before(printedTable(card));
    }
    redrawAll();
  };
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
}

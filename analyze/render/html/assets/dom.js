// Building blocks. Text only ever enters the page as text nodes, so a name from a trace cannot become markup.

const FONT = getComputedStyle(document.body).fontFamily;
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${FONT}`;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const button = (text, onclick, attributes = {}) => html("button", { type: "button", onclick, ...attributes }, text);
const note = (text) => text && html("p", { class: "note" }, prose(text));

/** Our sentences put code in backticks. */
const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

function refill(node, ...children) {
  node.replaceChildren();
  filled(node, {}, children);
}

/** Runs `change`, which builds the scrolling box inside `node` anew, and leaves that where the reader had it. */
function keepingScroll(node, change) {
  const { scrollLeft = 0, scrollTop = 0 } = node.querySelector(".scroll") ?? {};
  change();
  node.querySelector(".scroll")?.scrollTo(scrollLeft, scrollTop);
}

function legend(entries) {
  const swatch = ({ colour, style }) =>
    html("i", ["guide", "level"].includes(style) ? { class: style, style: { color: themed(colour) } } : { style: { background: themed(colour) } });
  return html("ul", { class: "legend" }, entries.map((entry) => html("li", {}, swatch(entry), entry.name)));
}

function showFacts(panel, name, facts) {
  const parts = facts.map(([key, value]) => html("span", {}, html("small", {}, `${key} `), value));
  panel.replaceChildren(html("div", {}, html("b", {}, name)), ...parts);
}

/** Calls `draw` with the node's width, now and whenever that changes. */
function onWidth(node, draw) {
  let last = 0;
  const redraw = () => node.clientWidth && draw((last = node.clientWidth));
  const check = () => node.clientWidth !== last && redraw();
  // Drawing changes the height, which an observer must not do while it is being notified of sizes.
  new ResizeObserver(() => requestAnimationFrame(check)).observe(node);
  redraws.push(redraw);
}
const redraws = [];
const redrawAll = () => redraws.forEach((redraw) => redraw());

function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (!Object.hasOwn(actions, key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[key]();
  });
}

const textWidth = (text) => ruler.measureText(text).width;

function fitted(text, width) {
  if (textWidth(text) <= width) return text;
  const letters = [...text];
  for (let kept = Math.min(letters.length - 1, Math.floor(width / 4)); kept > 1; kept--) {
    const head = Math.floor(kept / 3);
    const shorter = `${letters.slice(0, head).join("")}…${letters.slice(head - kept).join("")}`;
    if (textWidth(shorter) <= width) return shorter;
  }
  return "";
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const exact = (value) => value.toLocaleString("en", { maximumSignificantDigits: 12 });
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.001 ? 2 : 1)}%`;
const counted = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value) {
  if (value === null) return "–";
  return Math.abs(value) >= 100 ? exact(Math.round(value)) : exact(Number(value.toPrecision(3)));
}

function duration(us) {
  if (us >= 1e6) return `${(us / 1e6).toFixed(2)} s`;
  if (us >= 1e3) return `${(us / 1e3).toFixed(us >= 1e4 ? 1 : 2)} ms`;
  return `${us.toFixed(us >= 100 ? 0 : 1)} µs`;
}

// Scales, ticks and the frame around a chart.

const axisTitle = (axis) => (axis.unit ? `${axis.label} (${axis.unit})` : axis.label);
const inUnit = (value, axis) => (value === null ? "unknown" : `${figure(value)} ${axis.unit}`.trim());
/** For a tooltip. The axis says whether it is per step, which the page's switch does not change in a chart. */
const measured = (value, axis) => `${inUnit(value, axis)}\n${axis.label}`;
const label = (x, y, text, anchor = "start", attributes = {}) =>
  svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "central", ...attributes }, text);
const rule = (x1, y1, x2, y2, kind = "grid") => svg("line", { x1, y1, x2, y2, class: kind });
const tip = (text) => svg("title", {}, text);

function evenTicks(low, high, most) {
  const least = (high - low) / Math.max(most, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const ticks = [];
  for (let index = Math.ceil(low / step); index * step <= high + step * 1e-9; index++) ticks.push(index * step + 0);
  return ticks;
}

function logTicks(low, high, most) {
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    for (const factor of high / low > 100 ? [1] : [1, 2, 5]) ticks.push(factor * 10 ** power);
  }
  return thinned(ticks.filter((tick) => tick >= low && tick <= high), most);
}

/** Counts from the end, since the largest size or the last step is the one that people look for. */
const thinned = (items, most) => items.filter((_, index) => (items.length - 1 - index) % Math.ceil(items.length / Math.max(most, 1)) === 0);

/** Maps values to pixels, with ticks about `spacing` pixels apart. */
function scale(axis, low, high, from, to, spacing) {
  if (high <= low) high = low + 1;
  const warp = axis.log ? Math.log : (value) => value;
  const at = (value) => from + ((warp(value) - warp(low)) / (warp(high) - warp(low))) * (to - from);
  const most = Math.abs(to - from) / spacing;
  const ticks = axis.ticks.length ? thinned(axis.ticks, most + 1) : (axis.log ? logTicks : evenTicks)(low, high, most);
  return { at, ticks, from, to };
}

/** For an axis whose ticks have names. They are a unit apart, and the first and last name stay within `from` and `to`. */
function namedScale(axis, from, to) {
  const room = Math.max(...axis.names.map(textWidth)) + 12;
  const overhang = Math.max(room - (to - from) / axis.ticks.length, 0) / 2;
  const x = scale(axis, axis.ticks[0] - 0.5, axis.ticks.at(-1) + 0.5, Math.max(from, overhang), to - overhang, room);
  return { ...x, ticks: thinned(axis.ticks, (x.to - x.from) / room) };
}

function bottomAxis(axis, x, top, bottom) {
  const text = (tick) => axis.names[axis.ticks.indexOf(tick)] ?? exact(tick);
  return [
    x.ticks.map((tick) => [rule(x.at(tick), top, x.at(tick), bottom), label(x.at(tick), bottom + 12, text(tick), "middle")]),
    label((x.from + x.to) / 2, bottom + 30, axisTitle(axis), "middle", { class: "muted" }),
  ];
}

const leftMargin = (y) => 8 + Math.max(16, ...y.ticks.map((tick) => textWidth(exact(tick))));

function leftAxis(axis, y, left, right) {
  return [
    y.ticks.map((tick) => [rule(left, y.at(tick), right, y.at(tick)), label(left - 6, y.at(tick), exact(tick), "end")]),
    label(0, 6, axisTitle(axis), "start", { class: "muted" }),
  ];
}

/** Layers, steps or ranks, each `pitch` pixels wide, with as many labels as fit. */
function placeAxis(places, left, pitch, top, bottom) {
  const count = places.labels.length;
  const middle = (place) => left + pitch * (place + 0.5);
  const needed = (Math.max(...places.labels.map(textWidth)) + 10) / pitch;
  const stride = [1, 2, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100].find((one) => one >= needed) ?? Math.ceil(needed);
  const sections = places.sections.length ? places.sections : [[0, ""]];
  const parts = [label(left + (pitch * count) / 2, bottom + 30, places.title, "middle", { class: "muted" })];
  const wanted = [...places.marked, ...sections.map(([start]) => start), count - 1]; // the most wanted first
  sections.forEach(([start, name], index) => {
    const end = sections[index + 1]?.[0] ?? count;
    for (let place = start; place < end; place += stride) wanted.push(place);
    if (start) parts.push(rule(left + pitch * start, top - 14, left + pitch * start, bottom, "edge"));
    if (name) parts.push(label(left + (pitch * (start + end)) / 2, top - 8, fitted(name, pitch * (end - start)), "middle"));
  });
  const labelled = [];
  for (const place of wanted) if (labelled.every((other) => Math.abs(other - place) >= needed)) labelled.push(place);
  const look = (place) => (places.marked.includes(place) ? { class: "mark" } : {});
  const ticks = labelled.sort((a, b) => a - b).map((place) => label(middle(place), bottom + 12, places.labels[place], "middle", look(place)));
  const marks = places.marked.map((place) => label(middle(place), top - 7, ["▼", tip(`${placeName(places, place)}: slower than the rest`)], "middle", look(place)));
  return [parts, ticks, marks];
}

function placeName(places, place) {
  const stack = places.sections.findLast(([start]) => start <= place)?.[1] ?? "";
  return `${stack} ${places.title} ${places.labels[place]}`.trim();
}

// Stacked levels over time, with named bands above them and a pin on them.

const MOST_BAND_LINES = 40; // more would cover the picture
const BOLD_WIDTH = 1.15; // of the same text in the usual weight

/** Each level holds until the next edge. */
const stairs = (edges, levels) => levels.flatMap((level, index) => [`${edges[index]},${level}`, `${edges[index + 1]},${level}`]);

function drawAreas(chart, width) {
  const [top, bottom] = [40, 270];
  const highest = Math.max(chart.pin.y + chart.pin.rise, ...chart.curves.flatMap((curve) => curve.y));
  const y = scale(chart.y, 0, highest * 1.12, bottom, top, 30);
  const x = scale(chart.x, 0, chart.edges.at(-1), leftMargin(y), width - 12, 55);
  const edges = chart.edges.map(x.at);
  let tops = edges.slice(1).map(() => 0);
  const areas = chart.series.map((part) => {
    const bottoms = stairs(edges, tops.map(y.at)).reverse();
    tops = tops.map((level, index) => level + part.values[index]);
    return svg("polygon", { points: [...stairs(edges, tops.map(y.at)), ...bottoms].join(" "), ...painted(part.colours[0]) });
  });
  const curves = chart.curves.map((curve) => {
    const points = stairs(edges, curve.y.slice(0, -1).map(y.at)).join(" ");
    const dashes = curve.style === "guide" ? "5 4" : undefined;
    return svg("polyline", { points, fill: "none", style: { stroke: themed(curve.colour) }, "stroke-width": 1, "stroke-dasharray": dashes });
  });
  const frame = [leftAxis(chart.y, y, x.from, x.to), bottomAxis(chart.x, x, bottom, bottom)];
  const marks = [bandsAbove(chart.bands, x, top, bottom), pinOn(chart.pin, x, y)];
  return [bottom + AXIS_HEIGHT, frame, areas, curves, marks, levelReadout(chart, edges, top, bottom)];
}

/** The longest bands get their names first, and a name that would touch another is left out. */
function bandsAbove(bands, x, top, bottom) {
  const named = [];
  for (const { name, start, end } of [...bands].sort((a, b) => b.end - b.start - (a.end - a.start))) {
    const half = textWidth(name) / 2 + 3;
    const middle = clamp(x.at((start + end) / 2), half, x.to + 12 - half);
    if (name && named.every((other) => Math.abs(other.middle - middle) > other.half + half)) named.push({ name, middle, half });
  }
  const lines = bands.length <= MOST_BAND_LINES && bands.slice(1).map(({ start }) => rule(x.at(start), top, x.at(start), bottom, "edge"));
  return [lines, named.map(({ name, middle }) => label(middle, top - 9, name, "middle"))];
}

function pinOn(pin, x, y) {
  const [at, tipAt] = [x.at(pin.x), y.at(pin.y + pin.rise)];
  const half = (BOLD_WIDTH * textWidth(pin.text)) / 2;
  const look = { class: pin.rise ? "mark" : "pin" };
  const body = pin.rise
    ? svg("rect", { x: at - 3, y: tipAt, width: 6, height: y.at(pin.y) - tipAt, ...look })
    : svg("circle", { cx: at, cy: tipAt, r: 3.5 });
  return [body, label(clamp(at, x.from + half, x.to - half), tipAt - 11, pin.text, "middle", look)];
}

/** A tooltip with every level at the pointer. */
function levelReadout(chart, edges, top, bottom) {
  const words = tip("");
  const onpointermove = (event) => {
    const pointer = event.clientX - event.currentTarget.ownerSVGElement.getBoundingClientRect().left;
    const index = clamp(edges.findLastIndex((edge) => edge <= pointer), 0, edges.length - 2);
    const band = chart.bands.findLast(({ start }) => start <= chart.edges[index]);
    const levels = chart.series.map((part) => `${part.name}: ${inUnit(part.values[index], chart.y)}`).reverse();
    words.textContent = [`${inUnit(chart.edges[index], chart.x)} ${band.name}`.trim(), ...levels].join("\n");
  };
  const box = { x: edges[0], y: top, width: edges.at(-1) - edges[0], height: bottom - top };
  return svg("rect", { ...box, class: "readout", fill: "transparent", onpointermove }, words);
}

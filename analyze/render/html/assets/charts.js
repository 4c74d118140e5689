// The shapes of charts/model.py as SVG. Each takes a chart and a width, and gives a height and its parts.

const AXIS_HEIGHT = 40;
const painted = (colour) => ({ style: { fill: themed(colour) } });

function drawBars(chart, width) {
  // On a phone there is no room beside a bar, so its label goes above it.
  const isNarrow = width < 420;
  const pitch = isNarrow ? 34 : 24;
  const left = isNarrow ? 4 : Math.min(Math.max(...chart.labels.map(textWidth)) + 10, width * 0.42);
  const starts = chart.labels.map((_, row) => chart.starts[row] ?? 0);
  const ends = starts.map((start, row) => start + sum(chart.series.map((part) => part.values[row])));
  const right = width - 8 - (isNarrow ? 0 : Math.max(...chart.texts.map(textWidth)));
  const x = scale(chart.axis, Math.min(0, ...ends), Math.max(0, ...ends), left, right, Math.max(45, width / 14));
  const bottom = pitch * chart.labels.length + 2;
  const rows = chart.labels.map((name, row) => {
    const [top, thickness] = isNarrow ? [pitch * row + 18, 12] : [pitch * row + 4, 16];
    const middle = isNarrow ? top - 9 : top + 8;
    let edge = starts[row];
    const bars = chart.series.map((part) => {
      const [from, to] = [x.at(edge), x.at((edge += part.values[row] ?? 0))];
      const box = { x: Math.min(from, to), y: top, width: Math.max(Math.abs(to - from), 1), height: thickness };
      const words = `${name}${part.name && `, ${part.name}`}: ${measured(part.values[row], chart.axis)}`;
      return part.values[row] ? svg("rect", { ...box, ...painted(part.colours[row]) }, tip(words)) : null;
    });
    const text = chart.texts[row];
    if (isNarrow) {
      return [bars, label(0, middle, fitted(name, width - textWidth(text) - 12)), label(width, middle, text, "end")];
    }
    const hasNext = chart.starts.length && row < chart.labels.length - 1;
    return [
      hasNext ? rule(x.at(edge), top, x.at(edge), top + pitch + thickness, "edge") : null,
      bars,
      label(left - 8, middle, [fitted(name, left - 9), tip(name)], "end"),
      label(x.at(Math.max(starts[row], edge)) + 6, middle, text),
    ];
  });
  const zero = isNarrow ? null : rule(x.at(0), 0, x.at(0), bottom, "edge");
  return [bottom + AXIS_HEIGHT, bottomAxis(chart.axis, x, isNarrow ? bottom - 4 : 0, bottom), zero, rows];
}

function drawColumns(chart, width) {
  const { places, axis } = chart;
  const [top, bottom] = [places.sections.length || places.marked.length ? 36 : 22, 215];
  const totals = places.labels.map((_, place) => {
    const values = chart.series.map((part) => part.values[place]);
    return values.every((value) => value === null) ? null : sum(values);
  });
  const y = scale(axis, 0, Math.max(...totals) * 1.1, bottom, top, 32);
  const margin = leftMargin(y);
  const pitch = Math.min((width - margin) / totals.length, 110);
  const left = (margin + width - pitch * totals.length) / 2;
  const gap = pitch > 7 ? pitch * 0.1 : 0;
  const hasRoom = Math.max(...totals.map((total) => textWidth(figure(total)))) + 6 < pitch;
  const columns = totals.map((total, place) => {
    let edge = 0;
    const bars = chart.series.map((part) => {
      const [from, to] = [y.at(edge), y.at((edge += part.values[place] ?? 0))];
      const box = { x: left + pitch * place + gap, y: to, width: pitch - 2 * gap, height: from - to };
      const words = `${placeName(places, place)}, ${part.name}: ${measured(part.values[place], axis)}`;
      return from > to ? svg("rect", { ...box, ...painted(part.colours[place]), "shape-rendering": "crispEdges" }, tip(words)) : null;
    });
    return [bars, hasRoom && label(left + pitch * (place + 0.5), y.at(edge) - 9, figure(total), "middle")];
  });
  return [bottom + AXIS_HEIGHT, leftAxis(axis, y, margin, width), columns, placeAxis(places, left, pitch, top, bottom)];
}

function drawCurves(chart, width) {
  const [top, bottom] = [22, chart.y.log ? 290 : 215];
  const extent = (side) => {
    const values = chart.curves.flatMap((curve) => curve[side]);
    const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
    if (!chart[side].log) return [Math.min(low, 0), high * (side === "y" ? 1.05 : 1)];
    const slack = Math.max((high / low) ** 0.06, 1.15);
    return [low / slack, high * slack];
  };
  const y = scale(chart.y, ...extent("y"), bottom, top, 30);
  const isNamed = chart.x.names.length > 0;
  const x = isNamed ? namedScale(chart.x, leftMargin(y), width - 12) : scale(chart.x, ...extent("x"), leftMargin(y), width - 12, 55);
  const curves = chart.curves.map((curve) => {
    const points = curve.x.map((value, index) => [x.at(value), y.at(curve.y[index])]);
    const path = points.map(([px, py], index) => (!index ? `M${px} ${py}` : curve.style === "level" ? `H${px}V${py}` : `L${px} ${py}`));
    const stroke = { d: path.join(""), fill: "none", style: { stroke: themed(curve.colour) }, "stroke-width": curve.style === "line" ? 2 : 1.4 };
    const line = svg("path", { ...stroke, "stroke-dasharray": curve.style === "guide" ? "5 4" : undefined }, tip(curve.name));
    if (curve.style === "level" || curve.style === "guide") return line;
    const dots = points.map(([cx, cy], index) => {
      const where = inUnit(curve.y[index], chart.y) + (isNamed ? "" : ` at ${inUnit(curve.x[index], chart.x)}`);
      const r = Math.sqrt(12 + 130 * (curve.weights[index] ?? 0));
      const stroke = curve.weights[index] === 0 ? "none" : "var(--paper)"; // it would cover a crowd of small dots
      const look = { style: { fill: themed(curve.colour), stroke }, "fill-opacity": curve.style === "dots" ? 0.75 : 1 };
      return svg("circle", { cx, cy, r, ...look }, tip(`${curve.labels[index] ?? curve.name}\n${where}`));
    });
    return [curve.style === "line" && line, dots];
  });
  return [bottom + AXIS_HEIGHT, leftAxis(chart.y, y, x.from, x.to), bottomAxis(chart.x, x, top, bottom), curves];
}

function heatColour(ramp, share) {
  const position = share * (ramp.length - 1);
  const index = Math.min(Math.floor(position), ramp.length - 2);
  return mixed(ramp[index], ramp[index + 1], position - index);
}

/** One pixel a cell: thousands of rectangles would slow the whole page. */
function heatImage(values, colourOf) {
  const pixels = html("canvas", { width: values[0].length, height: values.length }).getContext("2d");
  values.forEach((line, row) =>
    line.forEach((value, place) => {
      pixels.fillStyle = colourOf(value);
      pixels.fillRect(place, row, 1, 1);
    }),
  );
  return svg("image", { href: pixels.canvas.toDataURL() });
}

function drawHeat(chart, width, ramp) {
  const { places, axis, values } = chart;
  const rows = chart.rows.map((row) => `${chart.row_title} ${row}`.trim());
  const [low, high] = chart.ends;
  const left = Math.min(Math.max(...rows.map(textWidth)) + 10, width * 0.35);
  const [pitch, rowPitch] = [(width - left) / places.labels.length, clamp(380 / rows.length, 5, 28)];
  const top = places.sections.length || places.marked.length ? 16 : 0;
  const bottom = top + rowPitch * rows.length;
  const colourOf = (value) => (value === null ? "#e1e5ec" : heatColour(ramp, (value - low) / (high - low)));
  const cellText = (value, row, place) => {
    const text = figure(value === null ? null : Number(value.toFixed(3)));
    return label(left + pitch * (place + 0.5), top + rowPitch * (row + 0.5), text, "middle", { fill: textOn(colourOf(value)) });
  };
  const hasRoom = pitch >= 42 && rowPitch >= 16;
  const texts = hasRoom && values.map((line, row) => line.map((value, place) => cellText(value, row, place)));
  const words = tip("");
  const onpointermove = (event) => {
    const origin = event.currentTarget.ownerSVGElement.getBoundingClientRect();
    const place = clamp(Math.floor((event.clientX - origin.left - left) / pitch), 0, places.labels.length - 1);
    const row = clamp(Math.floor((event.clientY - origin.top - top) / rowPitch), 0, rows.length - 1);
    words.textContent = `${placeName(places, place)}, ${rows[row]}: ${measured(values[row][place], axis)}`;
  };
  const box = { x: left, y: top, width: width - left, height: bottom - top, preserveAspectRatio: "none" };
  chart.image ??= heatImage(values, colourOf); // a new one would not load in time for printing
  const cells = svg("g", { onpointermove }, words, filled(chart.image, box, []), texts);
  const names = thinned([...rows.entries()], (bottom - top) / 15).map(([row, name]) =>
    label(left - 8, top + rowPitch * (row + 0.5), [fitted(name, left - 9), tip(name)], "end"),
  );
  return [bottom + AXIS_HEIGHT, cells, names, placeAxis(places, left, pitch, top, bottom)];
}

function drawLanes(chart, width) {
  const pitch = clamp(400 / chart.labels.length, 16, 32);
  const texts = chart.labels.map((name, lane) => (chart.marked.includes(lane) ? `▼ ${name}` : name));
  const left = Math.min(Math.max(...texts.map(textWidth)) * BOLD_WIDTH + 10, width * 0.4);
  const x = scale(chart.axis, 0, chart.end, left, width - 12, 55);
  const bottom = pitch * chart.labels.length + 2;
  const stretches = chart.parts.map(({ name, colour, spans }) =>
    spans.map(([lane, start, length]) => {
      const box = { x: x.at(start), y: pitch * lane + 3, width: x.at(start + length) - x.at(start), height: pitch - 5 };
      return svg("rect", { ...box, ...painted(colour) }, tip(`${chart.labels[lane]}, ${name}: ${inUnit(length, chart.axis)}`));
    }),
  );
  const look = (lane) => (chart.marked.includes(lane) ? { class: "mark" } : {});
  const names = texts.map((text, lane) => label(left - 8, pitch * (lane + 0.5), fitted(text, (left - 9) / BOLD_WIDTH), "end", look(lane)));
  return [bottom + AXIS_HEIGHT, bottomAxis(chart.axis, x, 0, bottom), stretches, names];
}

function chartLegend(shape, chart, ramp) {
  if (shape === "Lanes") return legend(chart.parts);
  if (shape === "Curves") return legend(chart.curves.filter((curve) => curve.name));
  if (shape === "Heat") {
    const [low, high] = chart.ends;
    const strip = html("i", { class: "ramp", style: { background: `linear-gradient(to right, ${ramp})` } });
    const ends = html("li", {}, figure(low), strip, figure(high));
    return html("ul", { class: "legend" }, html("li", {}, axisTitle(chart.axis)), ends);
  }
  const parts = chart.series.map(({ name, colours }) => ({ name, colour: colours[0] }));
  return parts[0].name && legend([...parts, ...(chart.curves ?? [])]);
}

function plotCard({ name, shape, chart }, ramp) {
  const draw = { Areas: drawAreas, Bars: drawBars, Columns: drawColumns, Curves: drawCurves, Heat: drawHeat, Lanes: drawLanes }[shape];
  const isWide = ["Areas", "Heat", "Lanes"].includes(shape) || chart.places?.labels.length > 64;
  const drawing = html("div", { class: "drawing" });
  onWidth(drawing, (width) => {
    const [height, ...parts] = draw(chart, width, ramp);
    drawing.replaceChildren(svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title }, parts));
  });
  const link = html("a", { href: `#table-${chart.table}`, "aria-label": `Table for ${chart.title}` }, "Table");
  return html(
    "figure",
    { id: `plot-${name}`, class: `card plot${isWide ? " wide" : ""}` },
    html("figcaption", {}, html("div", { class: "plot-head" }, html("h3", {}, chart.title), link), note(chart.note)),
    chartLegend(shape, chart, ramp),
    drawing,
  );
}

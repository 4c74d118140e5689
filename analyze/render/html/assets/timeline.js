// The zoomable timeline. Times are nanoseconds from the start of the window.

const LANE_PITCH = 46;
const LANE_HEIGHT = 27;
const RULER_HEIGHT = 38;
const NARROWEST_VIEW = 1000;
const PROMPT = "Point at anything in a lane to see what it is. Click to keep it here.";

/**
 * Summed events ran somewhere between their lane's single ones, so that is where their time is drawn.
 * Gives those stretches of the span at `index`, and how full they are. Earlier single events end by `reach`.
 */
function spreadOf({ start, end, busy, count }, index, reach) {
  const stretches = [];
  let from = Math.max(start[index], reach);
  for (let next = index + 1; start[next] < end[index]; next++) {
    if (count[next] > 1) continue;
    if (start[next] > from) stretches.push([from, start[next]]);
    from = Math.max(from, end[next]);
  }
  if (from < end[index]) stretches.push([from, end[index]]);
  const room = sum(stretches.map(([left, right]) => right - left));
  if (room >= busy[index]) return { stretches, density: busy[index] / (room || 1) };
  return { stretches: [[start[index], end[index]]], density: busy[index] / (end[index] - start[index] || 1) }; // they overlap others
}

function unpackedLane(packed) {
  let [time, reach] = [0, 0];
  const start = packed.advance.map((advance) => (time += advance));
  const lane = { ...packed, start, end: start.map((from, index) => from + packed.busy[index] + packed.slack[index]) };
  lane.spread = lane.count.map((count, index) => {
    if (count === 1) reach = Math.max(reach, lane.end[index]);
    return count > 1 ? spreadOf(lane, index, reach) : null;
  });
  return lane;
}

class Timeline {
  constructor({ lanes, looks, steps, window, rankedGaps }) {
    Object.assign(this, { looks, steps, window, rankedGaps, from: 0, to: window, chosen: null, isKept: false, onKeep: () => {} });
    this.colours = [...new Set(looks.map((look) => look.colour))];
    this.colourOfLook = looks.map((look) => this.colours.indexOf(look.colour));
    this.lanes = lanes.map(unpackedLane);
    this.canvas = html("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline" });
    this.range = html("output");
    this.facts = html("div", { class: "facts", "aria-live": "polite" }, PROMPT);
    onWidth(this.canvas, (width) => {
      this.width = width;
      this.draw();
    });
  }

  get length() {
    return this.to - this.from;
  }

  timeAt(x) {
    return this.from + (x / this.width) * this.length;
  }

  xOf(time) {
    return ((time - this.from) / this.length) * this.width;
  }

  allowed(length) {
    return Math.min(Math.max(length, NARROWEST_VIEW), this.window);
  }

  show(from, length) {
    length = this.allowed(length);
    this.from = clamp(from, 0, this.window - length);
    this.to = this.from + length;
    this.redraw();
  }

  pan(time) {
    this.show(this.from + time, this.length);
  }

  /** Keeps `around` where it is: by default the chosen span if that is in view, else the middle. */
  zoom(factor, around) {
    const chosen = this.chosen && this.middleOf(this.chosen);
    around ??= chosen > this.from && chosen < this.to ? chosen : (this.from + this.to) / 2;
    factor = Math.max(factor, NARROWEST_VIEW / this.length);
    this.show(around - (around - this.from) * factor, this.length * factor);
  }

  middleOf({ row, index }) {
    return (this.lanes[row].start[index] + this.lanes[row].end[index]) / 2;
  }

  /** The span of a lane that is nearest to a time; of several that hold it, the shortest. */
  nearest(row, time) {
    const { start, end } = this.lanes[row];
    let best = { row, index: 0, distance: Infinity, length: Infinity };
    for (let index = 0; index < start.length && start[index] - time <= best.distance; index++) {
      const [distance, length] = [Math.max(start[index] - time, time - end[index], 0), end[index] - start[index]];
      if (distance < best.distance || (distance === best.distance && length < best.length)) best = { row, index, distance, length };
    }
    return best;
  }

  spanAt(x, y) {
    const row = Math.floor((y - RULER_HEIGHT) / LANE_PITCH);
    const span = this.lanes[row] && this.nearest(row, this.timeAt(x));
    return span?.distance <= (4 / this.width) * this.length ? span : null;
  }

  walk(rows, spans) {
    const { chosen } = this;
    let next = this.nearest(clamp((chosen?.row ?? 0) + (chosen ? rows : 0), 0, this.lanes.length - 1), chosen ? this.middleOf(chosen) : this.from);
    if (chosen && spans) next = { row: chosen.row, index: clamp(chosen.index + spans, 0, this.lanes[chosen.row].start.length - 1) };
    this.keep(next);
    const middle = this.middleOf(next);
    if (middle < this.from || middle > this.to) this.show(middle - this.length / 2, this.length);
  }

  /** Longest first, as far as none that is summed could be longer. Sorted when first asked for, since they are many. */
  get gaps() {
    return (this.sortedGaps ??= this.lanes
      .flatMap((lane, row) => (lane.side === "idle" ? lane.busy.map((busy, index) => ({ row, index, busy })) : []))
      .filter(({ row, index }) => this.lanes[row].count[index] === 1)
      .sort((a, b) => b.busy - a.busy)
      .slice(0, this.rankedGaps));
  }

  /** What is merely pointed at gives way to what was chosen on purpose. */
  pointAt(span) {
    this.canvas.title = this.isKept && span ? this.nameOf(span) : "";
    if (!this.isKept) this.choose(span);
  }

  /** With no span, lets go. */
  keep(span) {
    this.isKept = Boolean(span);
    this.onKeep(span);
    if (span) return this.choose(span);
    this.chosen = null;
    refill(this.facts, PROMPT);
    this.redraw();
  }

  nameOf({ row, index }) {
    const lane = this.lanes[row];
    if (lane.count[index] > 1) return `${counted(lane.count[index], lane.side === "idle" ? "short gap" : "short event")}, summed`;
    return lane.side === "gpu" ? this.looks[lane.look[index]].name : lane.label;
  }

  choose(span) {
    if (!span || (span.row === this.chosen?.row && span.index === this.chosen.index)) return;
    this.chosen = span;
    const lane = this.lanes[span.row];
    const look = this.looks[lane.look[span.index]];
    const [start, end, busy] = [lane.start, lane.end, lane.busy].map((times) => times[span.index]);
    const times =
      lane.count[span.index] > 1
        ? [["Together", duration(busy / 1000)], ["Within", duration((end - start) / 1000)]]
        : [["Duration", duration(busy / 1000)]];
    showFacts(this.facts, this.nameOf(span), [...times, ...look.facts, ["Start", `${exact(start / 1e6)} ms`]]);
    this.redraw();
  }

  redraw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      this.draw();
    });
  }

  draw() {
    const { canvas, width, chosen } = this;
    const height = RULER_HEIGHT + LANE_PITCH * this.lanes.length + 2;
    canvas.style.aspectRatio = `${width} / ${height}`;
    this.theme = Object.fromEntries(["dark", "ink", "muted", "rule", "ground", "band"].map((name) => [name, themeValue(name)]));
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: ruler.font, textBaseline: "middle" });
    const topOf = (row) => RULER_HEIGHT + LANE_PITCH * (row + 1) - LANE_HEIGHT;
    this.drawRuler(pen, height);
    this.lanes.forEach((lane, row) => this.drawLane(pen, lane, topOf(row)));
    if (chosen) {
      const { start, end } = this.lanes[chosen.row];
      const [left, right] = [start, end].map((times) => clamp(this.xOf(times[chosen.index]), -4, width + 4));
      Object.assign(pen, { strokeStyle: this.theme.ink, lineWidth: 2 });
      pen.strokeRect(left - 1, topOf(chosen.row) - 1, right - left + 2, LANE_HEIGHT + 2);
    }
    this.range.value = `${duration(this.length / 1000)} of ${duration(this.window / 1000)}`;
  }

  drawRuler(pen, height) {
    const [unit, size] = this.to >= 5e9 && this.length >= 1e8 ? ["s", 1e9] : this.to >= 1e6 ? ["ms", 1e6] : ["µs", 1e3];
    for (const tick of evenTicks(this.from / size, this.to / size, this.width / 90)) {
      const [x, text] = [Math.round(this.xOf(tick * size)), `${exact(tick)} ${unit}`];
      pen.fillStyle = this.theme.rule;
      pen.fillRect(x, 0, 1, height);
      pen.fillStyle = this.theme.muted;
      if (x + textWidth(text) + 4 < this.width) pen.fillText(text, x + 4, 8);
    }
    this.steps.forEach(([step, ...times], index) => {
      const [left, right] = times.map((time) => clamp(this.xOf(time), 0, this.width));
      pen.fillStyle = index % 2 ? this.theme.band : this.theme.rule;
      pen.fillRect(left, 19, right - left, 17);
      pen.fillStyle = this.theme.ink;
      const text = [`step ${step}`, `${step}`].find((one) => textWidth(one) + 8 < right - left);
      if (text) pen.fillText(text, left + 4, 28);
    });
  }

  /** Wide spans are boxes. In a pixel that narrow ones share, each colour gets height for its share of the time. */
  drawLane(pen, lane, top) {
    const { width } = this;
    const colours = this.colours.map((colour) => onCanvas(colour, this.theme.dark === "1"));
    pen.fillStyle = this.theme.muted;
    pen.fillText(lane.label, 4, top - 8);
    pen.fillStyle = this.theme.ground;
    pen.fillRect(0, top, width, LANE_HEIGHT);
    const shares = new Float32Array(width * colours.length);
    const wide = [];
    const shade = (left, right, density, colour) => {
      for (let x = Math.max(Math.floor(left), 0); x < Math.min(right, width); x++) {
        shares[x * colours.length + colour] += density * (Math.min(right, x + 1) - Math.max(left, x));
      }
    };
    for (let index = 0; index < lane.start.length && lane.start[index] < this.to; index++) {
      if (lane.end[index] <= this.from) continue;
      const [left, right] = [this.xOf(lane.start[index]), this.xOf(lane.end[index])];
      const [spread, colour] = [lane.spread[index], this.colourOfLook[lane.look[index]]];
      if (spread) for (const [from, to] of spread.stretches) shade(this.xOf(from), this.xOf(to), spread.density, colour);
      else if (right - left > 6) wide.push([Math.max(left, 0), Math.min(right, width), this.looks[lane.look[index]]]);
      else shade(left, right, 1, colour);
    }
    for (let x = 0; x < width; x++) {
      const column = shares.subarray(x * colours.length, (x + 1) * colours.length);
      const perShare = LANE_HEIGHT / Math.max(sum(column), 1);
      let y = top + LANE_HEIGHT;
      column.forEach((share, colour) => {
        if (!share) return;
        pen.fillStyle = colours[colour];
        pen.fillRect(x, (y -= share * perShare), 1, share * perShare);
      });
    }
    for (const [left, right, look] of wide) {
      pen.fillStyle = colours[this.colours.indexOf(look.colour)];
      pen.fillRect(left, top, right - left - 0.5, LANE_HEIGHT);
      pen.fillStyle = textOn(look.colour);
      const room = right - left - 8;
      if (room <= 36) continue;
      const name = look.short && textWidth(look.name) > room ? look.short : look.name;
      pen.fillText(fitted(name, room), left + 4, top + LANE_HEIGHT / 2 + 1);
    }
  }
}

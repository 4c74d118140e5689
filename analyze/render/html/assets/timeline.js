// The zoomable timeline. Times are nanoseconds from the start of the window.

const LANE_PITCH = 46;
const LANE_HEIGHT = 27;
const RULER_HEIGHT = 38;
const NARROWEST_VIEW = 1000;
const PROMPT = "Point at anything in a lane to see what it is. Click to keep it here.";

class Timeline {
  constructor({ lanes, looks, steps, window }) {
    Object.assign(this, { looks, steps, window, from: 0, to: window, chosen: null, isKept: false });
    this.colours = [...new Set(looks.map((look) => look.colour))];
    this.colourOfLook = looks.map((look) => this.colours.indexOf(look.colour));
    this.lanes = lanes.map((lane) => {
      let time = 0;
      const start = lane.advance.map((advance) => (time += advance));
      return { ...lane, start, end: start.map((from, index) => from + lane.busy[index] + lane.slack[index]) };
    });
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

  /** Longest first. */
  gaps() {
    return this.lanes
      .flatMap((lane, row) => (lane.side === "idle" ? lane.busy.map((busy, index) => ({ row, index, busy })) : []))
      .filter(({ row, index }) => this.lanes[row].count[index] === 1)
      .sort((a, b) => b.busy - a.busy);
  }

  /** What is merely pointed at gives way to what was chosen on purpose. */
  pointAt(span) {
    this.canvas.title = this.isKept && span ? this.nameOf(span) : "";
    if (!this.isKept) this.choose(span);
  }

  /** With no span, lets go. */
  keep(span) {
    this.isKept = Boolean(span);
    if (span) return this.choose(span);
    this.chosen = null;
    refill(this.facts, PROMPT);
    this.redraw();
  }

  nameOf({ row, index }) {
    const lane = this.lanes[row];
    if (lane.count[index] > 1) return `${counted(lane.count[index], "short event")}, summed`;
    return lane.side === "gpu" ? this.looks[lane.look[index]].name : lane.label;
  }

  choose(span) {
    if (!span || (span.row === this.chosen?.row && span.index === this.chosen.index)) return;
    this.chosen = span;
    const lane = this.lanes[span.row];
    const look = this.looks[lane.look[span.index]];
    const start = `${exact(lane.start[span.index] / 1e6)} ms`;
    showFacts(this.facts, this.nameOf(span), [["Duration", duration(lane.busy[span.index] / 1000)], ...look.facts, ["Start", start]]);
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
    this.steps.forEach(([step, start], index) => {
      const [left, right] = [start, this.steps[index + 1]?.[1] ?? this.window].map((time) => clamp(this.xOf(time), 0, this.width));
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
    for (let index = 0; index < lane.start.length && lane.start[index] < this.to; index++) {
      if (lane.end[index] <= this.from) continue;
      const [left, right] = [this.xOf(lane.start[index]), this.xOf(lane.end[index])];
      if (right - left > 6 && lane.count[index] === 1) wide.push([Math.max(left, 0), Math.min(right, width), this.looks[lane.look[index]]]);
      else {
        const density = lane.busy[index] / (lane.end[index] - lane.start[index] || 1);
        const colour = this.colourOfLook[lane.look[index]];
        for (let x = Math.max(Math.floor(left), 0); x < Math.min(right, width); x++) {
          shares[x * colours.length + colour] += density * (Math.min(right, x + 1) - Math.max(left, x));
        }
      }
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

// The timeline with its buttons, legends and hints.

const GAP_IN_VIEW = 1 / 4; // of the width, so that what is on each side shows too

/** The counter is of the gap that is kept, however it was chosen. Looking at something else does not end the walk. */
function gapControls(view) {
  const position = html("span", { class: "position", "aria-live": "polite" });
  const total = sum(view.lanes.map(({ side, count }) => (side === "idle" ? sum(count) : 0)));
  let place = -1;
  const go = (step) => {
    const gap = view.gaps[place + step];
    if (!gap) return;
    const length = view.allowed(gap.busy / GAP_IN_VIEW);
    view.keep(gap);
    view.show(view.middleOf(gap) - length / 2, length);
  };
  // A button that is really disabled would drop the focus.
  const previous = button("Previous gap", () => go(-1), { "aria-disabled": true });
  const next = button("Next longest gap", () => go(1));
  view.onKeep = (span) => {
    const isGap = span && view.lanes[span.row].side === "idle";
    const found = isGap ? view.gaps.findIndex(({ row, index }) => row === span.row && index === span.index) : -1;
    if (found >= 0) place = found;
    const isLast = place === view.rankedGaps - 1;
    const rest = isLast && view.rankedGaps < total ? "; shorter ones are summed" : "";
    position.textContent = found < 0 ? "" : `Gap ${exact(place + 1)} of ${exact(total)}${rest}`;
    previous.setAttribute("aria-disabled", place <= 0);
    next.setAttribute("aria-disabled", isLast);
  };
  return view.rankedGaps > 0 && [previous, next, position];
}

function timelineCard(data) {
  const view = new Timeline(data);
  listenToPointers(view);
  listenToKeys(view);
  const legendOf = (title, sides) => {
    const groups = new Map(data.looks.filter((look) => look.group && sides.includes(look.side)).map((look) => [look.group, look.colour]));
    const list = legend([...groups].map(([name, colour]) => ({ name, colour })));
    list.prepend(html("li", {}, html("b", {}, title)));
    return groups.size > 0 && list;
  };
  const path = view.lanes.find((lane) => lane.side === "path");
  const pathLength = path && path.end.reduce((a, b) => Math.max(a, b)) - path.start[0];
  const controls = [
    button("Zoom in", () => view.zoom(1 / 2)),
    button("Zoom out", () => view.zoom(2)),
    button("Show all", () => view.show(0, data.window)),
    pathLength < data.window / 2 && button("Zoom to the critical path", () => view.show(path.start[0], pathLength)),
    gapControls(view),
  ];
  const keys = " Ctrl and the wheel zoom too. Keys: arrows choose an event, Escape lets it go, + and − zoom, A and D pan, 0 shows all.";
  return html(
    "div",
    { class: "card" },
    note(`Where events are thinner than a pixel, height shows their share of the time. ${data.note}`),
    html("div", { class: "controls" }, controls, view.range),
    view.canvas,
    view.facts,
    legendOf("CPU", ["host"]),
    legendOf("GPU", ["gpu", "idle"]),
    legendOf("Critical path, also", ["path"]),
    html("p", { class: "hint" }, "Drag to pan; pinch or double-click to zoom.", html("span", { class: "keys" }, keys)),
  );
}

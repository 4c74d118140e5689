// The timeline with its buttons, legends and hints.

const GAP_IN_VIEW = 1 / 4; // of the width, so that what is on each side shows too

function gapControls(view) {
  const position = html("span", { class: "position", "aria-live": "polite" });
  let gaps; // sorted when first asked for, since there can be a hundred thousand
  let place = -1;
  const go = (step) => {
    gaps ??= view.gaps();
    const gap = gaps[(place += step)];
    const length = view.allowed(gap.busy / GAP_IN_VIEW);
    view.keep(gap);
    view.show(view.middleOf(gap) - length / 2, length);
    position.textContent = `Gap ${exact(place + 1)} of ${exact(gaps.length)}`;
    [previous.disabled, next.disabled] = [place === 0, place === gaps.length - 1];
  };
  const previous = button("Previous gap", () => go(-1), { disabled: "" });
  const next = button("Next longest gap", () => go(1));
  return view.lanes.some(({ side, count }) => side === "idle" && count.includes(1)) && [previous, next, position];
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

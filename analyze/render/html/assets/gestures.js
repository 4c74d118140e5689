// How pointers, fingers and keys move the timeline.

const STILL = 4; // pixels; a pointer that moves less between down and up has clicked

function listenToPointers(view) {
  const { canvas } = view;
  const held = new Map(); // for each pointer that is down, the time that it grabbed and where it is
  let clickedAt = null;
  const spanUnder = (event) => view.spanAt(event.offsetX, event.offsetY);

  function grabAnew() {
    for (const pointer of held.values()) pointer.time = view.timeAt(pointer.x);
  }

  /** Keeps each grabbed time under its pointer: one pans, and two pinch. */
  function follow([first, second]) {
    const pinched = second && Math.abs(second.x - first.x) > STILL && Math.abs((second.time - first.time) / (second.x - first.x));
    const length = pinched ? view.allowed(pinched * view.width) : view.length;
    view.show(first.time - (first.x / view.width) * length, length);
  }

  canvas.addEventListener("pointerdown", (event) => {
    held.set(event.pointerId, { x: event.offsetX });
    grabAnew();
    clickedAt = held.size === 1 ? event.offsetX : null;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!held.has(event.pointerId)) return view.pointAt(spanUnder(event));
    held.get(event.pointerId).x = event.offsetX;
    if (clickedAt !== null && Math.abs(event.offsetX - clickedAt) < STILL) return;
    clickedAt = null;
    follow([...held.values()]);
  });
  canvas.addEventListener("pointerup", (event) => clickedAt !== null && view.keep(spanUnder(event)));
  canvas.addEventListener("lostpointercapture", (event) => {
    held.delete(event.pointerId);
    grabAnew();
  });
  canvas.addEventListener("dblclick", (event) => view.zoom(1 / 4, view.timeAt(event.offsetX)));
  // A pinch on a trackpad arrives as the wheel with Ctrl.
  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey) view.zoom(2 ** clamp(event.deltaY / 100, -1, 1), view.timeAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view.pan((event.deltaX / view.width) * view.length);
    else return; // a plain wheel scrolls the page
    event.preventDefault();
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

function listenToKeys(view) {
  onKeys(view.canvas, {
    "+": () => view.zoom(1 / 2),
    "=": () => view.zoom(1 / 2),
    "-": () => view.zoom(2),
    0: () => view.show(0, view.window),
    a: () => view.pan(-view.length / 4),
    d: () => view.pan(view.length / 4),
    ArrowLeft: () => view.walk(0, -1),
    ArrowRight: () => view.walk(0, 1),
    ArrowUp: () => view.walk(-1, 0),
    ArrowDown: () => view.walk(1, 0),
    Escape: () => view.keep(null),
  });
}

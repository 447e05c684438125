// Dragging over a lane or a plot moves the row, or with Shift zooms. A finger does so only by a tap, or once it goes sideways.
"use strict";

const tracks = (() => {
  const SIDEWAYS_PX = 10;
  let press = null;

  // A plot's track says which rows it shows. A lane shows all.
  function rowAt(track, clientX) {
    const [box, [start, stop]] = [track.getBoundingClientRect(), track.rows ?? [0, player.episode.length]];
    return clamp(Math.floor(start + ((clientX - box.left) / box.width) * (stop - start)), 0, player.episode.length - 1);
  }

  function follow({ clientX }) {
    if (!press.band) return player.scrubTo(rowAt(press.track, clientX));
    const { left, right } = press.track.getBoundingClientRect();
    const x = clamp(clientX, left, right);
    Object.assign(press.band.style, { left: `${Math.min(press.x, x) - left}px`, width: `${Math.abs(x - press.x)}px` });
  }

  function release() {
    press?.band?.remove();
    press = null;
  }

  const distances = (event) => [Math.abs(event.clientX - press.x), Math.abs(event.clientY - press.y)];

  on("pointerdown", ".track", (event, track) => {
    if (event.button) return;
    press = { track, x: event.clientX, y: event.clientY, isDragging: event.pointerType === "mouse" };
    if (event.shiftKey) track.append((press.band = element("i", { className: "band" })));
    track.setPointerCapture(event.pointerId);
    if (press.isDragging) follow(event);
  });
  on("pointermove", ".track", (event) => {
    if (!press) return;
    const [across, down] = distances(event);
    press.isDragging ||= across > SIDEWAYS_PX && across > 2 * down;
    if (press.isDragging) follow(event);
  });
  addEventListener("pointerup", (event) => {
    if (press?.band && distances(event)[0] > 2) {
      const ends = [press.x, event.clientX].map((x) => rowAt(press.track, x));
      zoom.show(Math.min(...ends), Math.abs(ends[1] - ends[0]) + 1);
    } else if (press && !press.isDragging && Math.max(...distances(event)) <= SIDEWAYS_PX) follow(event);
    release();
  });
  addEventListener("pointercancel", release); // the browser treats it as scrolling
  return { rowAt };
})();

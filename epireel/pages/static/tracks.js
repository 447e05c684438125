// Dragging over a lane or a plot moves the row. A finger does so only by a tap, or once it goes sideways.
"use strict";

(() => {
  const SIDEWAYS_PX = 10;
  let press = null;

  function follow({ clientX }) {
    const box = press.track.getBoundingClientRect();
    player.scrubTo(Math.floor(((clientX - box.left) / box.width) * player.episode.length));
  }

  const distances = (event) => [Math.abs(event.clientX - press.x), Math.abs(event.clientY - press.y)];

  on("pointerdown", ".track", (event, track) => {
    if (event.button) return;
    press = { track, x: event.clientX, y: event.clientY, isDragging: event.pointerType === "mouse" };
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
    if (press && !press.isDragging && Math.max(...distances(event)) <= SIDEWAYS_PX) follow(event);
    press = null;
  });
  addEventListener("pointercancel", () => (press = null)); // the browser treats it as scrolling
})();

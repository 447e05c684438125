// The rows that all plots show. They follow the player, and the timeline marks them.
"use strict";

const zoom = (() => {
  const FEWEST_ROWS = 8;
  const listeners = [];
  let [start, stop] = [0, player.episode.length]; // not whole numbers, so that small turns of a wheel add up

  function show(first, count) {
    const { length } = player.episode;
    count = clamp(count, Math.min(FEWEST_ROWS, length), length);
    start = clamp(first, 0, length - count);
    stop = start + count;
    const isAll = count === length;
    if (byId("zoomed")) byId("zoomed").textContent = isAll ? "" : `rows ${Math.round(start)}:${Math.round(stop)}`;
    for (const button of all("[data-zoom]")) button.disabled = button.dataset.zoom > 1 ? isAll : count <= FEWEST_ROWS;
    byId("lanes").classList.toggle("is-zoomed", !isAll);
    byId("lanes").style.setProperty("--window", `0 ${100 - (100 * stop) / length}% 0 ${(100 * start) / length}%`);
    for (const listener of listeners) listener();
  }

  // `fixed` stays at its place on the screen.
  function scale(factor, fixed = clamp(player.current() + 0.5, start, stop)) {
    const count = clamp((stop - start) * factor, FEWEST_ROWS, player.episode.length);
    show(fixed - ((fixed - start) * count) / (stop - start), count);
  }

  function turn(event) {
    const track = event.target.closest(".plot .track");
    if (!track) return;
    const { left, width } = track.getBoundingClientRect();
    const pixels = event.deltaMode ? 30 : 1;
    const sideways = event.shiftKey ? event.deltaX || event.deltaY : Math.abs(event.deltaX) > Math.abs(event.deltaY) && event.deltaX;
    if (event.ctrlKey || event.metaKey) {
      scale(2 ** clamp((event.deltaY * pixels) / 100, -0.5, 0.5), start + ((event.clientX - left) / width) * (stop - start));
    } else if (sideways) show(start + ((sideways * pixels) / width) * (stop - start), stop - start);
    else return; // the plots scroll
    event.preventDefault();
  }

  let followed = player.current();
  player.onShown((row) => {
    const count = stop - start;
    if (row !== followed && (row + 0.5 < start || row + 0.5 > stop)) show(row - count * (row > followed ? 0.1 : 0.9), count);
    followed = row;
  });
  player.onReload(() => show(start, stop - start));
  shortcuts.add("+ -", "zoom the plots in or out", { "+": () => scale(0.5), "=": () => scale(0.5), "-": () => scale(2) });
  on("click", "[data-zoom]", (_, button) => scale(Number(button.dataset.zoom)));
  on("dblclick", ".plot .track", () => scale(Infinity));
  document.querySelector("main").addEventListener("wheel", turn, { passive: false });
  show(start, stop);
  return { show, rows: () => [start, stop], onChange: (listener) => listeners.push(listener) };
})();

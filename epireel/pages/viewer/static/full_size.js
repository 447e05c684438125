// One stream at full size. It is a tile like the others, and so shows the same row.
"use strict";

(() => {
  const card = byId("full-size");
  const figure = card.querySelector("figure");
  const streams = () => [...new Set(player.episode.tiles.map((tile) => tile.stream))];

  function followAddress() {
    const number = streams().indexOf(address.get("full"));
    card.hidden = number < 0;
    if (number < 0) delete figure.dataset.tile;
    else figure.dataset.tile = number;
    player.draw();
  }

  function show(stream) {
    address.set({ full: stream });
    neighbours.drawLinks();
    followAddress();
    if (stream) scrollTo(0, 0);
  }

  const next = () => streams()[streams().indexOf(address.get("full")) + 1];
  shortcuts.add("z", "show each stream in turn at full size", { z: () => show(next()) });
  on("click", ".tiles canvas", (_, canvas) => show(canvas.closest("figure").dataset.stream));
  on("click", "#full-size button", () => show(null));
  address.onChange(followAddress);
  if (address.get("full")) followAddress();
})();

// How an episode's page shares the screen: the cameras' grid, the divider, the tabs, and one stream at full size.
"use strict";

const layout = (() => {
  const GAP = 6;
  const CAPTION = 18;
  const narrow = matchMedia("(max-width: 900px)"); // as in episode.css, where the page then scrolls
  const usual = () => all("#frames figure");
  const streams = () => usual().map((figure) => figure.dataset.stream);
  const shapeOf = (figure) => figure.dataset.shape.split(" ").map(Number);
  const aspectOf = (figure) => shapeOf(figure)[1] / shapeOf(figure)[0];
  const resizing = new ResizeObserver(() => requestAnimationFrame(redraw));

  // The grid in which the pictures are largest.
  function fitTiles() {
    const [grid, aspects] = [document.querySelector("#frames .tiles"), usual().map(aspectOf)];
    const widthsIn = (across) => {
      const down = Math.ceil(aspects.length / across);
      const width = (grid.clientWidth - GAP * (across - 1)) / across;
      const height = narrow.matches ? innerHeight / 2 : (grid.clientHeight - GAP * (down - 1)) / down - CAPTION;
      return aspects.map((aspect) => Math.max(1, Math.floor(Math.min(width, height * aspect))));
    };
    const area = (across) => widthsIn(across).reduce((sum, width, n) => sum + width ** 2 / aspects[n], 0);
    const best = aspects.map((_, n) => n + 1).reduce((most, across) => (area(across) > area(most) ? across : most));
    const across = narrow.matches ? Math.min(2, aspects.length) : best;
    const widths = widthsIn(across);
    grid.style.setProperty("--across", across);
    usual().forEach((figure, n) => (figure.style.width = `${widths[n]}px`));
  }

  // It fills the stage. A picture with more pixels than the screen has there scrolls, so that none is lost.
  function fitFullSize() {
    const [card, number] = [byId("full-size"), streams().indexOf(address.get("full"))];
    card.hidden = number < 0;
    for (const covered of all("#frames, #tabs")) covered.inert = !card.hidden && !narrow.matches;
    if (card.hidden) return;
    const [figure, tile] = [card.querySelector("figure"), usual()[number]];
    const room = Math.min(card.clientWidth, narrow.matches ? Infinity : (card.clientHeight - CAPTION) * aspectOf(tile));
    figure.dataset.tile = number;
    figure.style.width = `${Math.floor(Math.max(room, tile.offsetWidth, shapeOf(tile)[1] / devicePixelRatio))}px`;
  }

  function showTab() {
    const tabs = all("[role=tab]").map((tab) => [tab, byId(tab.getAttribute("aria-controls"))]);
    const [chosen] = tabs.find(([, panel]) => panel.id === address.get("tab")) ?? tabs[0] ?? [];
    for (const [tab, panel] of tabs) {
      tab.ariaSelected = String(tab === chosen);
      panel.hidden = tab !== chosen;
      if (tab === chosen) byId("zoom").hidden = !panel.querySelector(".charts");
    }
  }

  function apply() {
    showTab();
    if (!byId("frames")) return;
    const share = Number(address.get("split")) || (usual().length > 2 ? 48 : 44);
    byId("stage").style.setProperty("--split", `${clamp(share, 15, 80)}%`);
    fitTiles();
    fitFullSize();
  }

  function redraw() {
    apply();
    player.draw();
  }

  function choose(changes) {
    address.set(changes);
    neighbours.drawLinks();
    redraw();
  }

  // For a new page, and after its stage was replaced.
  function start() {
    resizing.disconnect();
    resizing.observe(byId("stage"));
    apply();
  }

  if (byId("frames")) {
    const next = () => streams()[streams().indexOf(address.get("full")) + 1];
    shortcuts.add("z", "show each stream in turn at full size", { z: () => choose({ full: next() }) });
  }
  on("click", ".tiles canvas", (_, canvas) => {
    choose({ full: canvas.closest("figure").dataset.stream });
    byId("full-size").scrollIntoView({ block: "nearest" });
  });
  on("click", "#full-size :is(button, canvas)", () => choose({ full: null }));
  // Before the other uses of Escape, so that closing the picture does not also cancel a choice of rows.
  addEventListener("keydown", (event) => {
    const isTaken = event.target.closest?.("input:not([type=range]), textarea") || document.querySelector(":popover-open, dialog[open]");
    if (event.key !== "Escape" || isTaken || byId("full-size")?.hidden !== false) return;
    event.stopPropagation();
    choose({ full: null });
  }, { capture: true });
  on("click", "[role=tab]", (_, tab) => choose({ tab: tab.getAttribute("aria-controls") }));
  on("pointerdown", "#divider", (event, divider) => divider.setPointerCapture(event.pointerId));
  on("pointermove", "#divider", (event, divider) => {
    const { left, width } = byId("stage").getBoundingClientRect();
    if (divider.hasPointerCapture(event.pointerId)) choose({ split: clamp(Math.round((100 * (event.clientX - left)) / width), 15, 80) });
  });
  // A clicked button gives up the focus, or the space bar would press it again.
  on("click", "main button", (event, button) => event.detail && button.blur());
  address.onChange(apply);
  return { start };
})();

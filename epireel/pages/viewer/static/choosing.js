// Which episodes of the list are chosen. The choice outlasts a change of page or filter, and a visit to an episode.
"use strict";

const choosing = (() => {
  const chosen = new Set(kept.get("chosen") ?? []);
  const listeners = [];
  let anchor = null;

  function draw() {
    const [found, shown] = [overview.found(), overview.shown()];
    for (const [number, row] of overview.rows().entries()) {
      const lead = row.querySelector(".lead");
      if (!lead.querySelector("input")) lead.prepend(element("input", { type: "checkbox", tabIndex: -1, ariaLabel: "Choose" }));
      row.classList.toggle("is-chosen", (lead.firstChild.checked = chosen.has(shown[number].page)));
    }
    const matching = found.filter((episode) => chosen.has(episode.page)).length;
    const box = Object.assign(byId("choose-all"), { checked: matching > 0 && matching === found.length, disabled: !found.length });
    box.indeterminate = matching > 0 && !box.checked;
    box.nextSibling.textContent = `all ${found.length.toLocaleString("en")}`;
    const outside = chosen.size > matching ? `, ${(chosen.size - matching).toLocaleString("en")} of them outside the filter` : "";
    byId("bulk-count").textContent = `${overview.counted(chosen.size)} chosen${outside}`;
    for (const listener of listeners) listener();
  }

  function set(episodes, isChosen) {
    for (const { page } of episodes) isChosen ? chosen.add(page) : chosen.delete(page);
    draw();
  }

  // A range runs from the last episode that was toggled, also over several pages.
  function toggle(episode, isRange) {
    if (!episode) return;
    const found = overview.found();
    const [from, to] = [found.findIndex((each) => each.page === anchor), found.indexOf(episode)];
    if (isRange && from >= 0) return set(found.slice(Math.min(from, to), Math.max(from, to) + 1), chosen.has(anchor));
    anchor = episode.page;
    set([episode], !chosen.has(episode.page));
  }

  function extend(step) {
    const from = overview.focused();
    overview.moveFocus(step);
    set([from, overview.focused()].filter(Boolean), true);
  }

  function toggleFocused() {
    if (!overview.focused()) overview.moveFocus(0);
    toggle(overview.focused());
  }

  const toggleAll = () => set(overview.found(), !overview.found().every((episode) => chosen.has(episode.page)));
  const forget = (pages) => set(pages.map((page) => ({ page })), false);

  on("click", "#list tbody tr", (event, row) => {
    const isSelectingText = !event.target.matches("input") && !getSelection().isCollapsed && row.contains(getSelection().anchorNode);
    if (event.target.closest("a") || (isSelectingText && !event.shiftKey)) return;
    toggle(overview.shown()[overview.rows().indexOf(row)], event.shiftKey);
    row.querySelector(".open").focus({ preventScroll: true });
  });
  on("mousedown", "#list tbody tr", (event) => event.shiftKey && event.preventDefault()); // or it would select text
  byId("choose-all").addEventListener("change", toggleAll);
  byId("choose-none").addEventListener("click", () => forget([...chosen]));
  shortcuts.add("c", "choose the episode; or click its row, with Shift for a range", { c: toggleFocused });
  shortcuts.add("J K", "move down or up, and choose on the way", { J: () => extend(1), K: () => extend(-1) });
  shortcuts.add("a Esc", "choose all that match the filter, or none", { a: toggleAll, Escape: () => forget([...chosen]) });
  addEventListener("pagehide", () => kept.set("chosen", [...chosen]));
  overview.onDraw(() => {
    const present = new Set(chosen.size ? overview.episodes().map((episode) => episode.page) : []);
    forget([...chosen].filter((page) => !present.has(page)));
  });
  if (overview.episodes().length) draw();
  return { pages: () => [...chosen], forget, onChange: (listener) => listeners.push(listener) };
})();

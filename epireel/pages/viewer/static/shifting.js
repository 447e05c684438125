// Previews a shift. The chosen streams show other rows, and nothing is written until it is applied.
"use strict";

(() => {
  const [bar, menu] = [byId("shifting"), byId("shifted")];
  if (!menu.options.length) return;
  let frames = 0;

  function preview(wanted, isOn = true) {
    frames = clamp(wanted, 1 - player.episode.length, player.episode.length - 1);
    bar.hidden = !isOn;
    byId("trial").textContent = `${frames > 0 ? "+" : ""}${frames} frames`;
    player.offsets.clear();
    for (const stream of JSON.parse(menu.value)) player.offsets.set(stream, frames);
    player.draw();
  }

  function otherStreams() {
    if (!bar.hidden) menu.selectedIndex = (menu.selectedIndex + 1) % menu.options.length;
    preview(frames);
  }

  // The preview ends at once: the shifted pictures must not be moved a second time when they come.
  function apply() {
    const [streams, asked] = [JSON.parse(menu.value), frames];
    if (bar.hidden || !asked) return;
    saving.save(`the shift of ${streams.join(" and ")} by ${asked}`, { type: "shift", streams, frames: asked });
    preview(0, false);
  }

  editing.add("shift", "s", "preview a shift; press again for other streams", otherStreams);
  editing.add("earlier", ",", "shift the preview to earlier frames", () => preview(frames - 1), { repeats: true });
  editing.add("later", ".", "shift the preview to later frames", () => preview(frames + 1), { repeats: true });
  editing.add("apply", "Enter", "apply the shift", apply);
  editing.add("cancel", "Escape", null, () => bar.hidden || preview(0, false));
  menu.addEventListener("change", () => {
    menu.blur();
    preview(frames);
  });
})();

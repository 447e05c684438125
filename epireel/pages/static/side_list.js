// The episodes beside the page, in the list's filter and order. Only the lines in view exist.
"use strict";

(() => {
  const LINE_PX = 44;
  const TALLEST_PX = 8_000_000; // browsers cut off taller elements
  const [box, holder] = [byId("side-list"), byId("side-list").firstChild];
  let [episodes, own, folder] = [[], -1, ""];
  let drawn = new Map();

  // A very long list scrolls by less than a line for each episode.
  const pitch = () => Math.min(LINE_PX, TALLEST_PX / episodes.length);
  const topAt = (scrolled) => (scrolled * (episodes.length * LINE_PX - box.clientHeight)) / (episodes.length * pitch() - box.clientHeight || 1);

  function findingsOf({ findings = {}, spoiled, standing, damaged }) {
    const names = Object.entries(findings).map(([name, count]) => (count > 1 ? `${name} ×${count}` : name));
    const text = [damaged && "damaged", ...names, standing !== "checked" && standing].filter(Boolean).join(", ");
    return element("span", { className: spoiled || damaged ? "found spoils" : "found muted", title: text }, text);
  }

  function lineOf(episode) {
    const outcome = element("span", { className: "outcome" }, episode.outcome === "none" ? "no outcome" : episode.outcome);
    outcome.dataset.outcome = episode.outcome;
    const name = element("b", {}, element("bdi", {}, episode.id.slice(folder.length)));
    const labels = element("div", {}, outcome, episode.excluded ? element("span", { className: "spoils" }, "excluded") : "", findingsOf(episode));
    const line = element("a", { title: `${episode.id}\n${episode.task}`, className: episode.excluded ? "is-excluded" : "" }, name, labels);
    if (episode === episodes[own]) line.ariaCurrent = "page";
    return line;
  }

  // A line that stays in view is kept, or a click on it could be lost.
  function draw() {
    const top = topAt(box.scrollTop);
    const [first, lines] = [Math.max(0, Math.floor(top / LINE_PX) - 2), new Map()];
    episodes.slice(first, first + box.clientHeight / LINE_PX + 6).forEach((episode, n) => {
      const line = drawn.get(episode) ?? holder.appendChild(lineOf(episode));
      line.href = listing.link(episode);
      line.style.top = `${box.scrollTop - top + (first + n) * LINE_PX}px`;
      lines.set(episode, line);
    });
    for (const [episode, line] of drawn) if (!lines.has(episode)) line.remove();
    drawn = lines;
  }

  // The list stays where it was on the last page, if this episode is in view there.
  neighbours.onList((ordered, place) => {
    const isNew = place !== own;
    [episodes, own] = [ordered, place];
    folder = (episodes[0]?.id ?? "").replace(/[^/]*$/, ""); // the one that all are in goes without saying
    for (const { id } of episodes) while (!id.startsWith(folder)) folder = folder.replace(/[^/]*\/$/, "");
    holder.style.height = `${episodes.length * pitch()}px`;
    if (isNew) {
      const top = kept.get("side list") ?? -Infinity;
      const isInView = top <= own * LINE_PX && (own + 2) * LINE_PX <= top + box.clientHeight;
      box.scrollTop = (isInView ? top : (own + 0.5) * LINE_PX - box.clientHeight / 3) / (topAt(1) || 1);
    }
    drawn.forEach((line) => line.remove());
    drawn.clear();
    draw();
  });
  neighbours.onLinks(draw);
  addEventListener("pagehide", () => episodes.length && kept.set("side list", topAt(box.scrollTop)));
  box.addEventListener("scroll", draw);
  new ResizeObserver(draw).observe(box);
})();

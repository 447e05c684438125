// Goes through the open findings by keyboard: those of this episode, and then those of the list's next one that has any.
"use strict";

const findings = (() => {
  const listeners = [];
  let last = null; // the one that was looked at last. It keeps the place after it is decided on
  let wasClosed = false; // if an undo then opens it again, it is the next in both directions

  const compare = (a, b) => a.start - b.start || a.stop - b.stop || (a.reason > b.reason) - (a.reason < b.reason);

  function read(line) {
    const { reason, start, stop } = line.dataset;
    return { line, reason: JSON.parse(reason), start: Number(start), stop: Number(stop) };
  }
  const open = () => all(".finding").map(read).sort(compare);

  // If the list is filtered by a kind of finding, the others are passed over.
  function wanted() {
    const kind = address.get("findings");
    const test = listing.findingTest(kind);
    const alone = ({ line, reason }) => ({ findings: { [reason.split(":")[0]]: 1 }, spoiled: Number(line.matches(".spoils")), standing: player.episode.listed.standing });
    return open().filter((each) => !kind || test(alone(each)));
  }

  function lookAt(found) {
    [last, wasClosed] = [found, false];
    player.scrubTo(found.start);
    for (const { line } of open()) line.classList.toggle("is-chosen", line === found.line);
    found.line.scrollIntoView({ block: "nearest" });
    tell("no-finding", null);
    for (const listener of listeners) listener(found);
  }

  async function step(direction) {
    const ahead = wanted().filter((each) => !last || direction * compare(each, last) > 0 || (wasClosed && !compare(each, last)));
    if (ahead.length) return lookAt(ahead.at(direction > 0 ? 0 : -1));
    const other = await neighbours.nearest(direction, listing.hasFindings);
    if (!other) {
      const again = last && open().find((each) => !compare(each, last));
      if (again) lookAt(again);
      return tell("no-finding", `The list has no ${direction > 0 ? "further" : "earlier"} open finding.`);
    }
    kept.set("finding", { page: other.page, direction });
    neighbours.leaveFor(listing.link(other));
  }

  function arrive() {
    const { page, direction } = kept.get("finding") ?? {};
    kept.set("finding", null);
    if (page !== document.body.dataset.page) return;
    last = null;
    step(direction);
  }

  on("click", ".finding .where", (_, button) => lookAt(read(button.closest(".finding"))));
  player.onReload(() => (wasClosed ||= Boolean(last) && open().every((each) => compare(each, last))));
  const key = (direction) => (event) => event.repeat || step(direction);
  shortcuts.add("f F", "go to the next or the previous open finding, also in other episodes", { f: key(1), F: key(-1) });
  addEventListener("DOMContentLoaded", arrive); // after the scripts that listen
  return { open, read, step, isSame: (a, b) => Boolean(b) && !compare(a, b), onLook: (listener) => listeners.push(listener) };
})();

// The keys and the buttons that edit: outcomes, chosen rows, findings, and exclusion.
"use strict";

const editing = (() => {
  const actions = new Map();
  let from = null;
  let to = null; // the last chosen row. Until it is set, the choice follows the player
  let finding = null;
  let answered = null;

  // [start, stop). With nothing chosen, the current row.
  function rows() {
    const ends = [from ?? player.current(), to ?? player.current()];
    return [Math.min(...ends), Math.max(...ends) + 1];
  }

  const findings = () =>
    all(".finding").map((line) => {
      const { reason, start, stop } = line.dataset;
      return { line, reason: JSON.parse(reason), start: Number(start), stop: Number(stop) };
    });
  const isChosen = ({ reason, start, stop }) => reason === finding?.reason && start === finding.start && stop === finding.stop;

  function drawChoice() {
    const [start, stop] = rows();
    const share = (row) => `${(100 * row) / player.episode.length}%`;
    const isOn = from !== null || to !== null;
    document.body.classList.toggle("has-choice", isOn);
    // Only then, since it has the whole page styled again.
    if (isOn) document.body.style.setProperty("--from", share(start));
    if (isOn) document.body.style.setProperty("--length", share(stop - start));
    tell("chosen", isOn && `${finding ? `${finding.reason}, rows` : "Rows"} ${start}:${stop}`);
    for (const each of findings()) each.line.classList.toggle("is-chosen", isChosen(each));
  }

  function choose(first = null, last = null, found = null) {
    [from, to, finding] = [first, last, found];
    drawChoice();
  }

  function askFor(label, list, then) {
    byId("asking").firstChild.textContent = label;
    byId("answer").setAttribute("list", list);
    byId("asking").hidden = false;
    byId("answer").select(); // the last answer of this kind is often the next
    if (byId("answer").dataset.kind !== list) byId("answer").value = "";
    byId("answer").dataset.kind = list;
    answered = then;
  }

  function stopAsking() {
    byId("answer").blur();
    byId("asking").hidden = true;
  }

  const setOutcome = (outcome) => saving.save(`the outcome ${outcome}`, { outcome }, true);

  // A label applies to the frames in the store, and the preview of a shift shows other frames.
  function isPreviewingShift() {
    const is = [...player.offsets.values()].some(Boolean);
    if (is) saving.say("First apply or cancel the shift.");
    return is;
  }

  function name(label, list, request) {
    if (isPreviewingShift()) return;
    const chosen = rows();
    askFor(`${label} ${chosen.join(":")}`, list, (text) => {
      saving.save(`${text} for rows ${chosen.join(":")}`, request(chosen, text));
      choose();
    });
  }

  function lookAt(found) {
    if (!found) return saving.say("The episode has no open finding.");
    player.scrubTo(found.start);
    choose(found.start, found.stop - 1, found);
    found.line.scrollIntoView({ block: "nearest" });
  }

  function nextFinding() {
    const open = findings();
    const chosen = open.findIndex(isChosen);
    return (chosen < 0 ? open.find(({ stop }) => stop > player.current()) : open[chosen + 1]) ?? open[0];
  }

  const findingOf = (button) => button && findings().find(({ line }) => line.contains(button));

  function decide(button, verb, request) {
    if (isPreviewingShift()) return;
    const found = findingOf(button) ?? findings().find(isChosen);
    if (!found) return saving.say("Choose a finding first, with f.");
    saving.save(`${verb} ${found.reason}`, request(found));
    choose();
  }

  // Each action has a button, and a key that does not repeat when it is held.
  function add(action, key, meaning, run, { repeats = false, shownAs = key } = {}) {
    actions.set(action, [...(actions.get(action) ?? []), run]);
    const runAll = (event) => (repeats || !event.repeat) && actions.get(action).forEach((each) => each());
    if (meaning) shortcuts.add(shownAs, meaning, { [key]: runAll });
  }

  const digit = (number) => [number, (event) => event.repeat || all("button[data-outcome]")[number - 1]?.click()];
  shortcuts.add("1 … 9", "set that outcome, and go to the next episode", Object.fromEntries([1, 2, 3, 4, 5, 6, 7, 8, 9].map((n) => digit(String(n)))));
  add("other", "0", "type another outcome, and go to the next episode", () => askFor("Outcome", "outcomes", setOutcome));
  add("from", "i", "start the chosen rows at this row", () => choose(player.current(), finding ? null : to));
  add("to", "o", "end the chosen rows at this row", () => choose(from, player.current()));
  add("bad", "b", "mark the chosen rows as bad, with a reason", () => name("Reason for rows", "reasons", (bad, reason) => ({ bad, reason })));
  add("span", "t", "give the chosen rows a text", () => name("Text for rows", "texts", (span, text) => ({ span, text })));
  add("clear", "c", "remove marks and texts from the chosen rows", () => {
    if (isPreviewingShift()) return;
    saving.save(`clearing rows ${rows().join(":")}`, { unmark: rows(), unspan: rows() });
    choose();
  });
  add("look", "f", "go to the next finding", () => lookAt(nextFinding()));
  add("accept", "a", "accept the finding, and mark its rows as bad", (button) =>
    decide(button, "accepting", ({ reason, start, stop }) => ({ bad: [start, stop], reason })),
  );
  add("dismiss", "d", "dismiss the finding, also for later checks", (button) =>
    decide(button, "dismissing", ({ reason, start, stop }) => ({ dismiss: [`${reason}@${start}:${stop}`] })),
  );
  add("exclude", "x", "exclude the episode, or include it again", () => {
    const exclude = !player.episode.excluded;
    saving.save(exclude ? "excluding" : "including", { exclude });
  });
  add("undo", "u", "undo this tab's last edit", saving.undo);
  add("retry", "r", "retry the edits that were not saved", saving.retry);
  add("discard", "w", "discard the edits that were not saved", saving.discard);
  const cancel = () => {
    stopAsking();
    choose();
  };
  add("cancel", "Escape", "cancel the choice of rows, or the shift", cancel, { shownAs: "Esc" });

  // A button gives up the focus, or the space bar would press it again.
  on("click", "[data-action]", (_, button) => {
    button.blur();
    for (const run of actions.get(button.dataset.action)) run(button);
  });
  on("click", ".finding .where", (_, button) => lookAt(findingOf(button)));
  on("click", "button[data-outcome]", (_, button) => setOutcome(JSON.parse(button.dataset.outcome)));
  on("keydown", "#answer", (event) => event.key === "Escape" && stopAsking());
  on("submit", "#asking", (event) => {
    event.preventDefault();
    stopAsking();
    answered(byId("answer").value.trim());
  });
  player.onMove(drawChoice);
  return { add };
})();

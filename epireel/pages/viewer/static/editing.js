// The keys and the buttons that edit: outcomes, chosen rows, findings, the task, fields and exclusion.
"use strict";

const editing = (() => {
  const actions = new Map();
  let from = null;
  let to = null; // the last chosen row. Until it is set, the choice follows the player
  let finding = null;

  // [start, stop). With nothing chosen, the current row.
  function rows() {
    const ends = [from ?? player.current(), to ?? player.current()];
    return [Math.min(...ends), Math.max(...ends) + 1];
  }

  function drawChoice() {
    const [start, stop] = rows();
    const share = (row) => `${(100 * row) / player.episode.length}%`;
    const isOn = from !== null || to !== null;
    document.body.classList.toggle("has-choice", isOn);
    // Only then, since it has the whole page styled again.
    if (isOn) document.body.style.setProperty("--from", share(start));
    if (isOn) document.body.style.setProperty("--length", share(stop - start));
    tell("chosen", isOn && `${finding ? `${finding.reason}, rows` : "Rows"} ${start}:${stop}`);
    for (const each of findings.open()) each.line.classList.toggle("is-chosen", findings.isSame(each, finding));
  }

  function choose(first = null, last = null, found = null) {
    [from, to, finding] = [first, last, found];
    drawChoice();
  }

  const setOutcome = (outcome) => saving.save(`the outcome ${outcome}`, { outcome }, true);

  // A label applies to the frames in the store, and the preview of a shift shows other frames.
  function isPreviewingShift() {
    const is = [...player.offsets.values()].some(Boolean);
    if (is) saving.say("First apply or cancel the shift.");
    return is;
  }

  // It asks even then, or the answer's letters would run as commands.
  function name(label, list, request) {
    const chosen = rows();
    isPreviewingShift();
    asking.open(`${label} ${chosen.join(":")}`, list, (text) => {
      if (isPreviewingShift()) return;
      saving.save(`${text} for rows ${chosen.join(":")}`, request(chosen, text));
      choose();
    });
  }

  // `lanes` are the episode's marks or its spans. `what` is the request's name for taking them away.
  function clear(lanes, what, noun) {
    const [start, stop] = rows();
    if (isPreviewingShift()) return;
    const hasAny = lanes.some(({ spans }) => spans.some(([first, end]) => first < stop && start < end));
    if (!hasAny && !saving.isBusy()) return saving.say(`Rows ${start}:${stop} have no ${noun}.`);
    saving.save(`clearing the ${noun} of rows ${start}:${stop}`, { [what]: [start, stop] });
    choose();
  }

  function setField(typed) {
    const [, name, value] = typed.match(/^(.*?)\s*=\s*(.*)$/) ?? [];
    if (name !== undefined) return saving.save(`the field ${name}`, { field: [name, value || null] });
    asking.open("That has no =. Type NAME=VALUE, or NAME= to remove the field", "fields", setField);
  }

  function decide(button, verb, request) {
    if (isPreviewingShift()) return;
    const found = button ? findings.read(button.closest(".finding")) : findings.open().find((each) => findings.isSame(each, finding));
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
  add("other", "0", "type another outcome, and go to the next episode", () => asking.open("Outcome", "outcomes", setOutcome));
  add("from", "i", "start the chosen rows at this row", () => choose(player.current(), finding ? null : to));
  add("to", "o", "end the chosen rows at this row", () => choose(from, player.current()));
  add("bad", "b", "mark the chosen rows as bad, with a reason", () => name("Reason for rows", "reasons", (bad, reason) => ({ bad, reason })));
  add("span", "t", "give the chosen rows a text", () => name("Text for rows", "texts", (span, text) => ({ span, text })));
  add("unmark", "c", "clear the marks of the chosen rows", () => clear(player.episode.bad, "unmark", "mark"));
  add("unspan", "C", "clear their text", () => clear(player.episode.spans, "unspan", "text"));
  add("look", "f", null, () => findings.step(1));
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
  const setTask = (task) => saving.save(`the task ${task}`, { task });
  add("task", "T", "edit the task", () => asking.open("Task", "tasks", setTask, player.episode.task ?? ""));
  add("field", "e", "set a field as NAME=VALUE, or remove it as NAME=", () => asking.open("Field, as NAME=VALUE", "fields", setField));
  add("undo", "u", "undo this tab's last edit, which the button at the top names", () => saving.takeBack("undo"));
  add("redo", "U", "redo it", () => saving.takeBack("redo"));
  add("retry", "r", "retry the edits that were not saved", saving.retry);
  add("discard", "w", "discard the edits that were not saved", saving.discard);
  const cancel = () => {
    asking.close();
    choose();
  };
  add("cancel", "Escape", "cancel the choice of rows, or the shift", cancel, { shownAs: "Esc" });

  // A button gives up the focus, or the space bar would press it again.
  on("click", "[data-action]", (_, button) => {
    button.blur();
    for (const run of actions.get(button.dataset.action)) run(button);
  });
  on("click", "button[data-outcome]", (_, button) => setOutcome(JSON.parse(button.dataset.outcome)));
  findings.onLook((found) => choose(found.start, found.stop - 1, found));
  player.onMove(drawChoice);
  return { add };
})();

// Edits the chosen episodes in one call. bulk.py has the requests.
"use strict";

(() => {
  const MOST_SUGGESTIONS = 200;
  const [bar, form, name, value] = ["bulk", "bulk-form", "bulk-name", "bulk-value"].map(byId);
  const most = Number(bar.dataset.most);
  let asked = null;
  let askedFrom = null;
  let isSaving = false;

  function draw() {
    const hasChoice = choosing.pages().length > 0;
    if (!hasChoice) asked = null;
    byId("bulk-tools").hidden = !hasChoice;
    form.hidden = !asked;
    name.hidden = name.disabled = byId("bulk-unset").hidden = asked !== "field";
    for (const button of bar.querySelectorAll("button")) button.disabled = isSaving;
    bar.hidden = !bar.querySelector("#bulk-tools:not([hidden]), #bulk-tools ~ div > :not([hidden])");
  }

  function say(said, remarks = [], failure = null) {
    tell("bulk-said", said);
    tell("bulk-remarks", remarks.join(" "));
    tell("bulk-failed", failure);
    draw();
  }

  // `work` gives what to say. That waits for the list, so that the two agree.
  async function run(doing, work) {
    if (isSaving) return tell("bulk-remarks", "That was ignored, because the last edit is still being saved.");
    isSaving = true;
    say(doing);
    const outcome = await work().catch((error) => [null, [], error.message]);
    await Promise.all([overview.reload(), liveParts.refresh()]);
    isSaving = false;
    say(...outcome);
  }

  function save(edit) {
    const pages = choosing.pages();
    if (!pages.length) return say("Choose some episodes first: click their rows, or press c.");
    if (pages.length > most) return say(null, [], `The viewer edits up to ${overview.counted(most)} at once. For more, use \`epireel label\`.`);
    run(`Saving ${overview.counted(pages.length)}…`, async () => {
      const { what, remarks } = await undoing.save("edits", { type: "label", pages, ...edit }).catch((error) => {
        throw new Error(`Not saved. ${error.message}`);
      });
      stopAsking();
      choosing.forget(pages); // or the next edit would reach them too
      return [what ? `Saved: ${what}.` : "Nothing changed: the chosen episodes were like that already.", remarks];
    });
  }

  function suggest() {
    const fill = (id, texts) => byId(id).replaceChildren(...[...new Set(texts)].slice(0, MOST_SUGGESTIONS).map((text) => new Option(text)));
    const used = overview.episodes().map((episode) => listing.choice(episode, asked === "field" ? listing.FIELD + name.value : asked));
    fill("bulk-values", [...(asked === "outcome" ? ["success", "failure"] : []), ...used.filter((text) => text !== "none")]);
    fill("bulk-names", overview.episodes().flatMap((episode) => Object.keys(episode.fields)));
  }

  function askFor(what) {
    if (!choosing.pages().length) return save({});
    if (!asked) askedFrom = document.activeElement;
    asked = what;
    form.reset();
    value.placeholder = what === "field" ? "value" : `the new ${what}`;
    suggest();
    draw();
    (what === "field" ? name : value).focus();
  }

  function stopAsking() {
    if (asked) askedFrom?.focus({ preventScroll: true });
    asked = null;
    draw();
  }

  on("click", "[data-asks]", (_, button) => askFor(button.dataset.asks));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    save({ [asked]: asked === "field" ? [name.value.trim(), value.value] : value.value });
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    stopAsking();
  });
  name.addEventListener("change", suggest);
  const [exclude, include] = [true, false].map((isExcluded) => () => save({ exclude: isExcluded }));
  const unset = () => name.reportValidity() && save({ field: [name.value.trim(), null] });
  for (const [id, action] of Object.entries({ exclude, include, unset, cancel: stopAsking })) {
    byId(`bulk-${id}`).addEventListener("click", action);
  }
  const [undo, redo] = ["undo", "redo"].map((way) => () => run("Saving…", async () => [(await undoing.takeBack(way)).said]));
  on("click", "#undo", undo);
  on("click", "#redo", redo);
  const asking = { o: () => askFor("outcome"), t: () => askFor("task"), e: () => askFor("field") };
  shortcuts.add("o t e", "give the chosen episodes an outcome, a task or a field", asking);
  shortcuts.add("x i", "exclude or include the chosen episodes", { x: exclude, i: include });
  shortcuts.add("u U", "undo or redo this tab's last edit", { u: (event) => event.repeat || undo(), U: (event) => event.repeat || redo() });
  addEventListener("beforeunload", (event) => isSaving && event.preventDefault()); // its result would go unseen
  addEventListener("pageshow", draw);
  choosing.onChange(draw);
  draw();
})();

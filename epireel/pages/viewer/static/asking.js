// Asks for a line of text. What is typed for a question never runs as commands, even if the page changes under it.
"use strict";

const asking = (() => {
  const PAUSE_MS = 1200; // after which a key is no longer part of what was being typed
  const IGNORED = "What you typed was ignored, because the page was changing.";
  const MAY_BE_TEXT = /^(?![npf])[a-z0]$/i; // all letters but those that move on, and the key that asks for an outcome
  const [form, input] = [byId("asking"), byId("answer")];
  let answered = null;
  let ignoresUntil = kept.get("ignores until") ?? 0;

  // `kind` names the list of suggestions. The last answer of a kind is often the next, unless `first` gives another.
  function open(question, kind, then, first = input.dataset.kind === kind ? input.value : "") {
    form.firstChild.textContent = question;
    form.hidden = false;
    input.setAttribute("list", (input.dataset.kind = kind));
    input.value = first;
    input.focus();
    input.select();
    answered = then;
  }

  function close() {
    input.blur();
    form.hidden = true;
  }

  // Between two pages a browser drops keys, so the key that asked may never have come.
  const isChanging = () => saving.isLeaving() || (player.shown() === null && performance.now() < 2 * PAUSE_MS);

  function screen(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input[type=text], input[type=number]")) return;
    if (Date.now() < ignoresUntil || (isChanging() && MAY_BE_TEXT.test(event.key))) {
      event.preventDefault();
      event.stopPropagation();
      ignoresUntil = ["Enter", "Escape"].includes(event.key) ? 0 : Date.now() + PAUSE_MS;
      kept.set("ignores until", ignoresUntil);
      tell("remarks", IGNORED);
    } else if (!form.hidden && event.key.length === 1) {
      event.stopPropagation(); // a click has taken the focus, and the letter is still the answer's
      input.focus();
    }
  }

  addEventListener("keydown", screen, true);
  on("keydown", "#answer", (event) => event.key === "Escape" && close());
  on("submit", "#asking", (event) => {
    event.preventDefault();
    close();
    answered(input.value.trim());
  });
  return { open, close };
})();

// Sends edits to the server in order, reports each result, and remembers this tab's edits for undo.
"use strict";

const saving = (() => {
  const SLOW_MS = 2000;
  const LEAVE_TIMEOUT_MS = 10_000;
  const page = document.body.dataset.page;
  const failures = []; // each stays visible until it is saved or discarded
  let queue = Promise.resolve();
  let unanswered = 0;
  let isLeaving = false;

  // Under the address's token, so that another store on the same port does not inherit it.
  const stored = (name) => `${location.pathname.split("/")[1]} ${name}`;
  const recall = (name) => JSON.parse(sessionStorage.getItem(stored(name)));
  const remember = (name, value) => sessionStorage.setItem(stored(name), JSON.stringify(value));

  function say(said, remarks = []) {
    tell("said", said);
    tell("remarks", remarks.join(" "));
  }

  function drawFailures() {
    byId("unsaved").hidden = !failures.length;
    byId("unsaved").firstChild.textContent = failures.map(({ what, cause }) => `Not saved: ${what}. ${cause}`).join(" ");
  }

  // `work` may give the address of a page to go to.
  function enqueue(work, mayLeave = false) {
    if (isLeaving) return tell("remarks", "That key was ignored, because the last edit is still being saved.");
    unanswered++;
    isLeaving = mayLeave; // a key that comes now may be meant for the next episode
    queue = queue.then(work).then((link) => {
      unanswered--;
      if (mayLeave) isLeaving = Boolean(link);
      if (link && !unanswered) neighbours.leaveFor(link);
    });
  }

  async function post(to, request) {
    say("Saving…");
    const slow = setTimeout(() => say("Still saving. Saving waits while another run writes to the store."), SLOW_MS);
    try {
      return await (await ask(`${to}/edits`, { method: "POST", body: JSON.stringify(request) })).json();
    } finally {
      clearTimeout(slow);
    }
  }

  const titled = (said) => `${document.querySelector("h1").textContent}: ${said}`;

  // The next page shows what was saved.
  function leavingWith(link, said, remarks) {
    remember("news", [said, remarks]);
    return link;
  }

  async function fail(what, error, again) {
    failures.push({ what, cause: error.message, again });
    if (error.isConflict) await refresh();
    say(null);
    drawFailures();
  }

  // `request` is a Label or a Shift of editing.py. With `movesOn`, the next episode opens once it is saved.
  function save(what, request, movesOn = false) {
    const { arrays } = player.episode.seen;
    enqueue(async () => {
      try {
        const { said, remarks, at } = await post(page, { type: "label", seen: { ...player.episode.seen, arrays }, ...request });
        if (at) remember("edits", [...(recall("edits") ?? []), { page, at }]);
        const link = movesOn && !failures.length && (await neighbours.linkTo("next"));
        if (link) return leavingWith(link, titled(said), remarks);
        await refresh();
        say(movesOn && !failures.length ? `${said} This is the last episode of the list.` : said, remarks);
      } catch (error) {
        await fail(what, error, () => save(what, request, movesOn));
      }
    }, movesOn);
  }

  // Undoes this tab's last edit, in any episode. If there is none, it undoes this episode's last edit.
  function undo() {
    enqueue(async () => {
      const earlier = recall("edits") ?? [];
      const last = earlier.pop() ?? { page, at: player.episode.lastEdit };
      if (!last.at) return say("There is nothing to undo.");
      const answer = await post(last.page, { type: "undo", at: last.at }).catch((error) => error);
      if (answer instanceof Error && !answer.isConflict) return fail("the undo", answer, undo);
      remember("edits", earlier);
      const [said, remarks] = answer instanceof Error ? [null, [answer.message]] : [answer.said, []];
      if (last.page !== page) return leavingWith(`${last.page}.html${address.carried()}`, said, remarks);
      await refresh();
      say(said, remarks);
    });
  }

  function clearFailures(isRetried) {
    for (const { again } of failures.splice(0)) if (isRetried) again();
    drawFailures();
  }

  // Moving on just after an edit waits for it. If that takes long, the browser asks.
  neighbours.beforeLeaving(async () => {
    if (!unanswered || isLeaving) return;
    isLeaving = true;
    await Promise.race([queue, new Promise((resolve) => setTimeout(resolve, LEAVE_TIMEOUT_MS))]);
    isLeaving = !unanswered && !failures.length;
    if (isLeaving) leavingWith(null, titled(byId("said").textContent), [byId("remarks").textContent]);
  });
  addEventListener("beforeunload", (event) => (unanswered || failures.length) && event.preventDefault());
  addEventListener("pageshow", () => (isLeaving = false));
  say(...(recall("news") ?? [null]));
  remember("news", null);
  return { save, undo, say, retry: () => clearFailures(true), discard: () => clearFailures(false) };
})();

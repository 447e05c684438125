// Sends edits to the server in order, and reports each result.
"use strict";

const saving = (() => {
  const SLOW_MS = 2000;
  const LEAVE_TIMEOUT_MS = 10_000;
  const page = document.body.dataset.page;
  const failures = []; // each stays visible until it is saved or discarded
  let queue = Promise.resolve();
  let unanswered = 0;
  let isLeaving = false;
  let destination = null; // where an undo leads. The edits that wait behind it were not meant for this episode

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
    if (isLeaving) return tell("remarks", "That key was ignored, because the page is about to change.");
    unanswered++;
    isLeaving = mayLeave; // a key that comes now may be meant for the next episode
    queue = queue.then(work).then((link) => {
      unanswered--;
      if (mayLeave) isLeaving = Boolean(link) && !failures.length; // with failures the browser asks, and may stay
      if (!unanswered) destination = null;
      if (link && !unanswered) neighbours.leaveFor(link);
    });
  }

  async function waitFor(answer) {
    kept.set("news", null);
    say("Saving…");
    const slow = setTimeout(() => say("Still saving. Saving waits while another run writes to the store."), SLOW_MS);
    return answer.finally(() => clearTimeout(slow));
  }

  const id = document.querySelector("h1").textContent;
  const titled = (said) => `${id}: ${said}`;

  // The next page shows what was saved.
  function leavingWith(link, said, remarks) {
    kept.set("news", [said, remarks]);
    return link;
  }

  async function fail(what, error, again) {
    failures.push({ what, cause: error.message, again });
    if (error.status === CONFLICT) await refresh();
    say(null);
    drawFailures();
  }

  // `request` is a Label or a Shift of editing.py. With `movesOn`, the next episode opens once it is saved.
  // A retry names the same `arrays`, so that rows are not saved, or a shift made again, after the frames have moved.
  function save(what, request, movesOn = false, arrays = player.episode.seen.arrays) {
    enqueue(async () => {
      if (destination) return leavingWith(destination, kept.get("news")?.[0], [`Ignored, because the page was changing: ${what}.`]);
      try {
        const asked = { type: "label", seen: { ...player.episode.seen, arrays }, ...request };
        const { what: saved, remarks } = await waitFor(undoing.save(`episodes/${page}/edits`, asked, { page, id }));
        const said = saved ? `Saved: ${saved}.` : "Nothing changed.";
        const link = movesOn && !failures.length && (await neighbours.linkTo("next"));
        if (link) return leavingWith(link, titled(said), remarks);
        await refresh();
        say(movesOn && !failures.length ? `${said} This is the last episode of the list.` : said, remarks);
      } catch (error) {
        await fail(what, error, (isLast) => save(what, request, movesOn && isLast, arrays));
      }
    }, movesOn);
  }

  // `way` is "undo" or "redo". It goes to the episode that it has changed.
  function takeBack(way) {
    enqueue(async () => {
      const { said = null, page: changed = page, message } = await waitFor(undoing.takeBack(way)).catch((error) => error);
      destination = changed === page ? null : `${changed}.html${address.carried()}`;
      if (destination) return leavingWith(destination, said, []);
      await refresh();
      say(said, message ? [message] : []);
    }, undoing.isElsewhere(way));
  }

  // Only the last may move on, since nothing is sent after that.
  function clearFailures(isRetried) {
    if (isRetried && isLeaving) return;
    while (failures.length) {
      const { again } = failures.shift();
      if (isRetried) again(!failures.length);
    }
    drawFailures();
  }

  // Moving on just after an edit waits for it. If that takes long, the browser asks.
  neighbours.beforeLeaving(async () => {
    isLeaving = unanswered > 0 || !failures.length;
    if (!unanswered) return;
    await Promise.race([queue, new Promise((resolve) => setTimeout(resolve, LEAVE_TIMEOUT_MS))]);
    isLeaving = !unanswered && !failures.length;
    if (isLeaving && !kept.get("news")) leavingWith(null, titled(byId("said").textContent), [byId("remarks").textContent]);
  });
  addEventListener("beforeunload", (event) => (unanswered || failures.length) && event.preventDefault());
  addEventListener("pageshow", () => (isLeaving = false));
  say(...(kept.get("news") ?? [null]));
  kept.set("news", null);
  return { save, takeBack, say, isBusy: () => unanswered > 0, isLeaving: () => isLeaving, retry: () => clearFailures(true), discard: () => clearFailures(false) };
})();

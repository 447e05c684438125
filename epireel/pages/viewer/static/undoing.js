// This tab's edits, from the list and from episodes' pages, for undo and redo. The buttons name what they take back.
"use strict";

const undoing = (() => {
  const WAYS = { undo: ["Undo", "Undone"], redo: ["Redo", "Redone"] };
  const { root, page: here } = document.body.dataset;
  let edits = { undo: [], redo: [] };

  const nameOf = ({ what, page, id }) => (page && page !== here ? `${what} in ${id.split("/").at(-1)}` : what);
  const post = async (path, request) => (await ask(root + path, { method: "POST", body: JSON.stringify(request) })).json();

  function draw() {
    for (const [way, [verb]] of Object.entries(WAYS)) {
      const [button, last] = [byId(way), edits[way].at(-1)];
      button.hidden = !last;
      if (last) button.title = button.lastChild.textContent = `${verb}: ${nameOf(last)}`;
    }
  }

  function keep() {
    kept.set("edits", edits);
    draw();
  }

  // Gives the server's answer. `episode` is { page, id }, if the edit is of one episode's page.
  async function save(path, request, episode) {
    const { what, remarks, call } = await post(path, request);
    // An edit whose call is not known cannot be undone, and an undo must not pass over it.
    if (what) edits = { undo: call ? [...edits.undo, { what, call, ...episode }] : [], redo: [] };
    keep();
    return { what, remarks };
  }

  // `way` is "undo" or "redo". Gives what to say, and the page of the episode that it was about.
  async function takeBack(way) {
    const [last, [, done]] = [edits[way].at(-1), WAYS[way]];
    if (!last) return { said: `This tab has no edit to ${way}.` };
    try {
      const { call } = await post("edits", { type: "take back", call: way === "undo" ? last.call : last.undo });
      edits[way].pop();
      if (way === "redo") edits.undo.push(last);
      else if (call) edits.redo.push({ ...last, undo: call });
      return { said: `${done}: ${last.what}.`, page: last.page };
    } catch (error) {
      if (error.status < 500) edits[way].pop(); // it is refused for good, and must not block those before it
      throw new Error(`Not ${done.toLowerCase()}: ${nameOf(last)}. ${error.message}`);
    } finally {
      keep();
    }
  }

  function recall() {
    edits = kept.get("edits") ?? edits;
    draw();
  }

  recall();
  addEventListener("pageshow", (event) => event.persisted && recall());
  return { save, takeBack, isElsewhere: (way) => (edits[way].at(-1)?.page ?? here) !== here };
})();

// Brings the first page or the lags up to date when they are seen again: a check or a shift may have run meanwhile.
"use strict";

const liveParts = (() => {
  const drawn = new Map(all("[data-live]").map((part) => [part.id, part.outerHTML]));
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    try {
      const fresh = new DOMParser().parseFromString(await (await ask(location.pathname)).text(), "text/html");
      if (turn !== latest) return;
      tell("trouble", null);
      for (const part of fresh.querySelectorAll("[data-live]")) {
        if (drawn.get(part.id) === part.outerHTML) continue;
        drawn.set(part.id, part.outerHTML);
        byId(part.id).replaceWith(part);
      }
    } catch (error) {
      tell("trouble", `This page may be out of date. ${error.message}`);
    }
  }

  // Coming from a terminal gives the window the focus, as coming from another tab does.
  addEventListener("focus", () => dispatchEvent(new Event("storechange")));
  addEventListener("storechange", refresh);
  addEventListener("pageshow", (event) => event.persisted && refresh());
  return { refresh };
})();

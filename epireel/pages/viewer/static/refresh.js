// Updates the page from the store without a reload, so that no key press or typed text is lost.
"use strict";

const refresh = (() => {
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    try {
      const fresh = new DOMParser().parseFromString(await (await ask(location.pathname)).text(), "text/html");
      if (turn !== latest) return;
      tell("trouble", null);
      if (JSON.parse(fresh.getElementById("episode").textContent).version === player.episode.version) return;
      for (const part of all("[data-live]")) {
        const [newer, { scrollTop }] = [fresh.getElementById(part.id), part];
        if (part.dataset.live && part.dataset.live === newer.dataset.live) continue;
        part.replaceWith(newer);
        newer.scrollTop = scrollTop;
      }
      player.reload();
    } catch (error) {
      tell("trouble", `This page may be out of date. ${error.message}`);
    }
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  addEventListener("pageshow", (event) => event.persisted && refresh());
  return refresh;
})();

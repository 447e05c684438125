// The part of the address after # holds the state of a page, so that it survives a paste, a reload and Back.
"use strict";

const address = (() => {
  const PAUSE_MS = 300; // browsers refuse a page that changes its address many times a second
  const listeners = [];
  let written = location.hash;
  let values = new URLSearchParams(written.slice(1));
  let pause = null;

  function write() {
    const hash = values.size ? `#${values}` : "";
    if (hash === written || location.hash !== written) return; // what a person has just pasted comes first
    history.replaceState(null, "", hash || location.pathname + location.search);
    written = location.hash;
    clearTimeout(pause);
    pause = setTimeout(() => {
      pause = null;
      write();
    }, PAUSE_MS);
  }

  function read() {
    written = location.hash;
    values = new URLSearchParams(written.slice(1));
    for (const listener of listeners) listener();
  }

  addEventListener("hashchange", read);
  addEventListener("pageshow", (event) => event.persisted && read());
  addEventListener("click", write, true); // it may be on a link
  return {
    get: (name) => values.get(name),
    entries: () => [...values],
    onChange: (listener) => listeners.push(listener),
    flush: write,

    // An empty value removes the name.
    set(changes) {
      for (const [name, value] of Object.entries(changes)) value ? values.set(name, value) : values.delete(name);
      if (pause === null) write();
    },

    // For a link to another page, which has rows of its own.
    carried() {
      const kept = new URLSearchParams([...values].filter(([name]) => name !== "row"));
      return kept.size ? `#${kept}` : "";
    },
  };
})();

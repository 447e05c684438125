// What every page uses. Text only ever enters a page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// With no text, it hides the paragraph.
function tell(id, text) {
  Object.assign(byId(id), { textContent: text ?? "", hidden: !text });
}

// For elements that may be replaced while the page is open.
function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handle(event, target);
  });
}

// A page from disk cannot fetch, so it loads scripts. `read` takes what the script has left, before another can run.
function loadScript(src, read = () => {}) {
  return new Promise((resolve, reject) => {
    const script = element("script", { src, onerror: () => reject(new Error(`${src.split("?")[0]} could not be loaded.`)) });
    script.onload = () => {
      script.remove();
      resolve(read());
    };
    document.head.append(script);
  });
}

// For the viewer's pages. Like fetch, but it throws the server's error message, with its status.
async function ask(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The viewer does not answer. Is `epireel view` still running?");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}
const CONFLICT = 409;

// What a tab remembers from page to page of one store. A browser may refuse, and the pages then do without.
const kept = (() => {
  const key = (name) => `${new URL(document.body.dataset.root || ".", location).pathname} kept ${name}`;
  const attempt = (use) => {
    try {
      return use();
    } catch {
      return null;
    }
  };
  return {
    get: (name) => attempt(() => JSON.parse(sessionStorage.getItem(key(name)))),
    set: (name, value) =>
      attempt(() => {
        sessionStorage.removeItem(key(name)); // so that one too large to keep does not leave an older one
        sessionStorage.setItem(key(name), JSON.stringify(value));
      }),
  };
})();

const shortcuts = (() => {
  const actions = new Map();
  const TYPED_INTO = "input[type=text], input[type=search], input[type=number]";

  document.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || event.target.closest?.(TYPED_INTO)) return;
    if ([" ", "Enter"].includes(event.key) && event.target.closest?.("a, button, select, summary, [type=checkbox]")) return;
    if (event.key === "Escape" && byId("help").matches(":popover-open")) return;
    const action = actions.get(event.key);
    if (!action) return;
    event.preventDefault();
    action(event);
  });
  on("keydown", TYPED_INTO, (event, input) => event.key === "Escape" && input.blur());

  // `keys` maps KeyboardEvent.key to its action. `names` and `meaning` go into the page's list of keys.
  function add(names, meaning, keys) {
    for (const [key, action] of Object.entries(keys)) actions.set(key, action);
    const shown = names.split(" ").map((name) => element("kbd", {}, name));
    byId("keys").append(element("div", {}, element("dt", {}, ...shown), element("dd", {}, meaning)));
  }

  add("?", "show these keys", { "?": () => byId("help").togglePopover() });
  return { add };
})();

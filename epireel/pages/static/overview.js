// Draws one page of the list of episodes, and keeps its controls and the address in sync.
"use strict";

(() => {
  const PAGE_LENGTH = 50;
  const MOST_CHOICES = 100;
  const form = document.querySelector(".filters");
  const number = (value) => value.toLocaleString("en");
  let episodes = [];
  let page = 0;

  function thumbnail(episode) {
    const note = (className, text) => element("span", { className }, text);
    if (episode.damaged) return note("damaged", "damaged");
    if (!episode.hasCamera) return note("no-camera", "no camera");
    const image = element("img", { src: listing.thumbnail(episode), alt: "", loading: "lazy" });
    image.onerror = () => image.replaceWith(note("no-camera", "no picture"));
    return image;
  }

  function line(episode) {
    const href = listing.link(episode);
    const outcome = element("span", { className: "outcome" }, episode.outcome);
    outcome.dataset.outcome = episode.outcome;
    const meter = element("span", { className: "meter" }, element("i", {}));
    meter.firstChild.style.width = episode.bad ? `max(2px, ${100 * episode.bad}%)` : "0";
    const tags = Object.entries(episode.fields).map(([name, value]) => element("span", {}, `${name}: ${value}`));
    if (episode.excluded) tags.unshift(element("span", { className: "excluded" }, "excluded"));
    const cells = [
      [element("a", { href, tabIndex: -1 }, thumbnail(episode))],
      [element("a", { href, className: "open" }, episode.id), element("div", { className: "tags" }, ...tags)],
      [episode.source],
      [element("span", { className: episode.task === "none" ? "muted" : "task", title: episode.task }, episode.task)],
      [outcome],
      [episode.length, element("div", { className: "muted" }, `${number(episode.rows)} rows`)],
      [episode.share, meter],
    ];
    const className = episode.excluded ? "is-excluded" : "";
    return element("tr", { className }, ...cells.map((content) => element("td", {}, ...content)));
  }

  // A menu also offers what the address asks for, even if no episode has that value now.
  function drawMenus() {
    const fields = [...new Set(episodes.flatMap((episode) => Object.keys(episode.fields)))].sort();
    const asked = address.entries().map(([name]) => name).filter((name) => name.startsWith(listing.FIELD));
    const names = new Set(["source", "outcome", "excluded", ...fields.map((name) => listing.FIELD + name), ...asked]);
    const menus = [...names].flatMap((name) => {
      const [label, chosen] = [name.replace(listing.FIELD, ""), address.get(name) ?? ""];
      const values = new Set(episodes.map((episode) => listing.choice(episode, name)));
      const isUseful = name === "excluded" ? values.has("yes") : label === name || values.size <= MOST_CHOICES;
      if (!isUseful && !chosen) return [];
      const options = [...values.add(chosen)].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
      const menu = element("select", { name, ariaLabel: label }, new Option(`${label}: any`, ""));
      menu.append(...options.map((value) => new Option(`${label}: ${value}`, value, false, value === chosen)));
      return [menu];
    });
    byId("menus").replaceChildren(...menus);
  }

  function drawList(wanted) {
    const found = episodes.filter(listing.filter()).sort(listing.order());
    page = clamp(wanted, 0, Math.max(0, Math.ceil(found.length / PAGE_LENGTH) - 1));
    address.set({ page });
    const first = page * PAGE_LENGTH;
    const shown = found.slice(first, first + PAGE_LENGTH);
    document.querySelector("#list tbody").replaceChildren(...shown.map(line));
    byId("count").textContent = found.length
      ? `${number(first + 1)}–${number(first + shown.length)} of ${number(found.length)}`
      : "No episode matches";
    byId("back").disabled = page === 0;
    byId("next").disabled = first + shown.length >= found.length;
    const order = address.get("descending") ? "descending" : "ascending";
    for (const header of all("th[data-sort]")) header.ariaSort = header.dataset.sort === listing.sortKey() ? order : "none";
  }

  function followAddress() {
    form.elements.text.value = address.get("text") ?? "";
    form.elements.flawed.checked = address.get("flawed") !== null;
    drawMenus();
    drawList(Number.parseInt(address.get("page"), 10) || 0);
  }

  function turnTo(wanted) {
    drawList(wanted);
    scrollTo(0, Math.min(scrollY, document.querySelector("main").offsetTop));
  }

  function moveFocus(step) {
    const links = all("#list .open");
    links[clamp(links.indexOf(document.activeElement) + step, 0, links.length - 1)]?.focus();
  }

  async function load() {
    try {
      episodes = await listing.load();
      followAddress();
    } catch (error) {
      tell("trouble", error.message);
    }
  }

  on("click", "th[data-sort]", (_, header) => {
    const descending = header.dataset.sort === listing.sortKey() && !address.get("descending");
    address.set({ sort: header.dataset.sort, descending: descending && "on" });
    turnTo(0);
  });
  form.addEventListener("input", ({ target }) => {
    address.set({ [target.name]: target.type === "checkbox" ? target.checked && "on" : target.value });
    turnTo(0);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    moveFocus(1);
  });
  byId("back").addEventListener("click", () => turnTo(page - 1));
  byId("next").addEventListener("click", () => turnTo(page + 1));
  shortcuts.add("/", "filter; Enter then goes to the list", { "/": () => form.elements.text.select() });
  shortcuts.add("j k", "move down or up the list; Enter opens the episode", { j: () => moveFocus(1), k: () => moveFocus(-1) });
  shortcuts.add("n p", "show the next or the previous 50 episodes", { n: () => turnTo(page + 1), p: () => turnTo(page - 1) });
  addEventListener("pageshow", (event) => event.persisted && load());
  load().then(() => address.onChange(followAddress));
})();

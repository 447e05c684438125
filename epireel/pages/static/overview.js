// Draws one page of the list of episodes and the summary of their findings, keeps the controls and the address in sync,
// and comes back to the place where the list was left.
"use strict";

const overview = (() => {
  const PAGE_LENGTH = 50;
  const MOST_CHOICES = 100;
  const MOST_EXPLAINED = 6;
  const STATES = { spoiling: "spoil rows", any: "any open", none: "none open", "out of date": "out of date", "not checked": "not checked" };
  const form = document.querySelector(".filters");
  const meanings = JSON.parse(byId("tally").dataset.meanings); // by the checks' names, the worst first
  const number = (value) => value.toLocaleString("en");
  const counted = (count) => `${number(count)} episode${count === 1 ? "" : "s"}`;
  const listeners = [];
  let [episodes, found, shown] = [[], [], []];
  let sorted = { by: null, episodes: [] };
  let page = 0;
  let visited = null;

  const rank = (name) => Object.keys(meanings).indexOf(name);
  const worstFirst = (names, spoils) => names.sort((a, b) => spoils(b) - spoils(a) || rank(a) - rank(b));
  const rows = () => all("#list tbody tr");
  const focused = () => shown[rows().indexOf(document.activeElement.closest("#list tbody tr"))];

  function thumbnail(episode) {
    const note = (className, text) => element("span", { className }, text);
    if (episode.damaged) return note("damaged", "damaged");
    if (!episode.hasCamera) return note("no-camera", "no camera");
    const image = element("img", { src: listing.thumbnail(episode), alt: "", loading: "lazy" });
    image.onerror = () => image.replaceWith(note("no-camera", "no picture"));
    return image;
  }

  function findings(episode) {
    const spoils = (name) => name in episode.spoiling;
    const chips = worstFirst(Object.keys(episode.findings), spoils).map((name) => {
      const [count, meaning] = [episode.findings[name], meanings[name] ?? name];
      const title = spoils(name) ? `${meaning}. Rows are spoiled by ${episode.spoiling[name]} of ${count}.` : meaning;
      return element("span", { className: spoils(name) ? "chip spoils" : "chip", title }, count > 1 ? `${name} ×${count}` : name);
    });
    if (episode.standing === "out of date") chips.push(element("span", { className: "standing" }, episode.standing));
    if (chips.length) return element("div", { className: "chips" }, ...chips);
    return element("span", { className: "muted" }, episode.standing === "checked" ? "none" : episode.standing);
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
      [element("div", { className: "lead" }, element("a", { href, tabIndex: -1 }, thumbnail(episode)))],
      [element("a", { href, className: "open" }, episode.id), element("div", { className: "tags" }, ...tags)],
      [episode.source],
      [element("span", { className: episode.task === "none" ? "muted" : "task", title: episode.task }, episode.task)],
      [outcome],
      [episode.length, element("div", { className: "muted" }, `${number(episode.rows)} rows`)],
      [episode.share, meter],
      [findings(episode)],
    ];
    const properties = { className: episode.excluded ? "is-excluded" : "", ariaCurrent: episode.page === visited ? "true" : null };
    return element("tr", properties, ...cells.map((content) => element("td", {}, ...content)));
  }

  // For each check and each state that some episode has: its name in the address, its label and its episodes.
  function tally() {
    const spoiling = new Set(episodes.flatMap((episode) => Object.keys(episode.spoiling)));
    const checks = [...new Set(episodes.flatMap((episode) => Object.keys(episode.findings)))];
    return [...worstFirst(checks, (name) => spoiling.has(name)), ...Object.keys(STATES)]
      .map((name) => ({ name, spoils: spoiling.has(name), count: episodes.filter(listing.findingTest(name)).length }))
      .filter(({ count }) => count);
  }

  function drawTally(counts) {
    const has = (name) => counts.some((each) => each.name === name);
    const buttons = counts.filter(({ name }) => !["spoiling", "any", "none"].includes(name)).map(({ name, spoils, count }) => {
      const className = name in STATES ? "standing" : spoils ? "chip spoils" : "chip";
      const title = `${counted(count)}: ${meanings[name] ?? name}`;
      return element("button", { className, value: name, title }, `${name} `, element("b", {}, number(count)));
    });
    const explained = (button) => element("div", {}, button, " ", element("span", { className: "muted" }, meanings[button.value] ?? ""));
    const chips = buttons.length > MOST_EXPLAINED ? buttons : buttons.map(explained);
    const [open, spoiled] = ["any", "spoiling"].map((name) => counts.find((each) => each.name === name)?.count ?? 0);
    const sentences = [];
    if (open) sentences.push(`Open in ${number(open)} of ${counted(episodes.length)}. ${spoiled ? `They spoil rows in ${number(spoiled)}` : "None spoils rows"}.`);
    else if (has("none")) sentences.push("No checked episode has an open finding of its own.");
    if (has("out of date") || has("not checked")) sentences.push(" Run ", element("code", {}, "epireel check"), " for what is not checked or out of date.");
    byId("tally").replaceChildren(element("span", {}, ...sentences), element("div", { className: "chips" }, ...chips));
  }

  function menu(name, label, options) {
    const made = element("select", { name, ariaLabel: label }, new Option(`${label}: ${name === "findings" ? "all" : "any"}`, ""));
    made.append(...options.map(([value, text]) => new Option(`${label}: ${text}`, value, false, value === address.get(name))));
    return made;
  }

  // A menu also offers what the address asks for, even if no episode has that value now.
  function drawMenus(counts) {
    const fields = [...new Set(episodes.flatMap((episode) => Object.keys(episode.fields)))].sort();
    const asked = address.entries().map(([name]) => name).filter((name) => name.startsWith(listing.FIELD));
    const names = new Set(["source", "outcome", "excluded", ...fields.map((name) => listing.FIELD + name), ...asked]);
    const menus = [...names].flatMap((name) => {
      const [label, chosen] = [name.replace(listing.FIELD, ""), address.get(name) ?? ""];
      const values = new Set(episodes.map((episode) => listing.choice(episode, name)));
      const isUseful = name === "excluded" ? values.has("yes") : label === name || values.size <= MOST_CHOICES;
      if (!isUseful && !chosen) return [];
      const options = [...values.add(chosen)].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
      return [menu(name, label, options.map((value) => [value, value]))];
    });
    const kinds = [...new Set([...Object.keys(STATES), ...counts.map(({ name }) => name), address.get("findings")])].filter(Boolean);
    const labels = new Map(Object.entries(STATES));
    byId("menus").replaceChildren(menu("findings", "findings", kinds.map((name) => [name, labels.get(name) ?? name])), ...menus);
  }

  // Sorting takes longer than filtering, so typing does not repeat it.
  function find() {
    const by = ["sort", "descending", "findings"].map(address.get).join();
    if (sorted.by !== by) sorted = { by, episodes: [...episodes].sort(listing.order()) };
    found = sorted.episodes.filter(listing.filter());
    tell("why-none", found.length ? null : listing.problem());
    tell("left-list", null);
  }

  function drawList(wanted) {
    page = clamp(wanted, 0, Math.max(0, Math.ceil(found.length / PAGE_LENGTH) - 1));
    address.set({ page });
    const first = page * PAGE_LENGTH;
    shown = found.slice(first, first + PAGE_LENGTH);
    document.querySelector("#list tbody").replaceChildren(...shown.map(line));
    byId("count").textContent = found.length
      ? `${number(first + 1)}–${number(first + shown.length)} of ${number(found.length)}`
      : "No episode matches";
    byId("back").disabled = page === 0;
    byId("next").disabled = first + shown.length >= found.length;
    const order = address.get("descending") ? "descending" : "ascending";
    for (const header of all("th[data-sort]")) header.ariaSort = header.dataset.sort === listing.sortKey() ? order : "none";
    for (const button of all("#tally button")) button.ariaPressed = String(button.value === address.get("findings"));
    for (const listener of listeners) listener();
  }

  function followAddress() {
    const counts = tally();
    form.elements.text.value = address.get("text") ?? "";
    form.elements.flawed.checked = address.get("flawed") !== null;
    drawTally(counts);
    drawMenus(counts);
    find();
    drawList(Number.parseInt(address.get("page"), 10) || 0);
  }

  function turnTo(wanted) {
    drawList(wanted);
    const top = document.querySelector(".list").offsetTop - document.querySelector(".toolbar").offsetHeight;
    scrollTo(0, Math.min(scrollY, top));
  }

  function change(values) {
    address.set(values);
    find();
    turnTo(0);
  }

  // `place` counts among all that match. The page moves only as far as it must to show that row.
  function focusOn(place, mayScroll = true) {
    if (!found.length) return;
    const wanted = clamp(place, 0, found.length - 1);
    if (Math.floor(wanted / PAGE_LENGTH) !== page) drawList(Math.floor(wanted / PAGE_LENGTH));
    const row = rows()[wanted % PAGE_LENGTH];
    row.querySelector(".open").focus({ preventScroll: true });
    if (!mayScroll) return;
    const { top, bottom } = row.getBoundingClientRect();
    const least = Math.max(0, document.querySelector(".toolbar").getBoundingClientRect().bottom);
    const most = innerHeight - (byId("bulk")?.offsetHeight ?? 0);
    const above = Math.min(least, document.querySelector(".toolbar").offsetHeight);
    scrollBy(0, top < above ? top - above : Math.max(0, bottom - most));
  }

  function moveFocus(step) {
    const below = document.querySelector(".toolbar").getBoundingClientRect().bottom;
    const inView = Math.max(0, rows().findIndex((row) => row.getBoundingClientRect().top >= below - 1));
    focusOn(focused() ? found.indexOf(focused()) + step : page * PAGE_LENGTH + inView);
  }

  // Where the episode is, or would be if it still matched.
  function placeOf(episode) {
    const order = listing.order();
    return found.filter((each) => order(each, episode) < 0).length;
  }

  // Loads the list again, and keeps the keyboard's place in it.
  async function reload() {
    try {
      const fresh = await listing.load();
      if (episodes.length && JSON.stringify(fresh) === JSON.stringify(episodes)) return;
      const before = focused();
      [episodes, sorted] = [fresh, {}];
      followAddress();
      if (before) focusOn(placeOf(episodes.find((each) => each.id === before.id) ?? before), false);
    } catch (error) {
      tell("trouble", error.message);
    }
  }

  const filterOf = () => JSON.stringify([page, ...new FormData(form), address.get("sort"), address.get("descending")]);

  async function comeBack() {
    const left = kept.get("place");
    visited = kept.get("visited");
    kept.set("visited", null);
    await reload();
    drawList(page);
    if (left?.filter === filterOf()) {
      for (const id of left.opened) if (byId(id)) byId(id).open = true;
      scrollTo(0, left.scroll);
    }
    const episode = episodes.find((each) => each.page === visited);
    if (!episode) return;
    if (!found.includes(episode)) tell("left-list", `${episode.id}, which you came from, does not match the filter.`);
    focusOn(placeOf(episode));
  }

  function notePlace() {
    const opened = all("details[id][open]").map((each) => each.id);
    if (episodes.length) kept.set("place", { filter: filterOf(), scroll: scrollY, opened });
  }

  function openFirstFinding() {
    const first = found.find(listing.hasFindings);
    if (!first) return;
    kept.set("finding", { page: first.page, direction: 1 });
    address.flush();
    location.assign(listing.link(first));
  }

  on("click", "th[data-sort]", (_, header) => {
    const { sort } = header.dataset;
    const descending = sort === listing.sortKey() ? !address.get("descending") : sort === "findings";
    change({ sort, descending: descending && "on" });
  });
  on("click", "#tally button", (_, { value }) => {
    form.elements.findings.value = value === address.get("findings") ? "" : value;
    change({ findings: form.elements.findings.value });
  });
  on("click", "#spanning a", (_, link) => {
    const episode = episodes.find((each) => link.pathname.endsWith(`/${each.page}.html`));
    if (episode) link.href = listing.link(episode);
  });
  // For a browser that keeps each file's storage apart, and so hides what the episode's page notes.
  on("click", "#list a", (event, link) => {
    if (!event.ctrlKey && !event.metaKey && !event.shiftKey) kept.set("visited", shown[rows().indexOf(link.closest("tr"))].page);
  });
  form.addEventListener("input", ({ target }) => change({ [target.name]: target.type === "checkbox" ? target.checked && "on" : target.value }));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    focusOn(page * PAGE_LENGTH);
  });
  byId("back").addEventListener("click", () => turnTo(page - 1));
  byId("next").addEventListener("click", () => turnTo(page + 1));
  shortcuts.add("/", "filter; Enter then goes to the list", { "/": () => form.elements.text.select() });
  shortcuts.add("j k", "move down or up the list; Enter opens the episode", { j: () => moveFocus(1), k: () => moveFocus(-1) });
  shortcuts.add("n p", "show the next or the previous 50 episodes", { n: () => turnTo(page + 1), p: () => turnTo(page - 1) });
  shortcuts.add("f", "go to the list's first open finding; there, f goes to the next", { f: openFirstFinding });
  history.scrollRestoration = "manual"; // the browser would scroll before the list is there
  addEventListener("pagehide", notePlace);
  addEventListener("pageshow", (event) => event.persisted && comeBack());
  addEventListener("storechange", reload);
  comeBack().then(() => address.onChange(followAddress));
  return {
    counted,
    focused,
    moveFocus,
    reload,
    rows,
    episodes: () => episodes,
    found: () => found,
    shown: () => shown,
    onDraw: (listener) => listeners.push(listener),
  };
})();

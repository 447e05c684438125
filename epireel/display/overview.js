// Sorts, filters and pages the list of episodes. Text only ever enters the page as text nodes.
"use strict";

const PAGE_LENGTH = 50;
const episodes = JSON.parse(document.getElementById("episodes").textContent);
const form = document.querySelector(".filters");
const headers = [...document.querySelectorAll("th[data-sort]")];
const [back, next] = ["back", "next"].map((id) => document.getElementById(id));
const collator = new Intl.Collator("en", { numeric: true });
const number = (value) => value.toLocaleString("en");

// The address keeps the view, so that it is still there on the way back from an episode.
const saved = new URLSearchParams(location.hash.slice(1));
let sortKey = headers.some((header) => header.dataset.sort === saved.get("sort")) ? saved.get("sort") : "id";
let descending = saved.has("descending");
let page = Math.max(0, Number.parseInt(saved.get("page"), 10) || 0);
for (const name of ["text", "source", "outcome"]) form.elements[name].value = saved.get(name) ?? "";
form.elements.flawed.checked = saved.has("flawed");

function save() {
  const view = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  view.set("sort", sortKey);
  if (descending) view.set("descending", "on");
  if (page) view.set("page", page);
  history.replaceState(null, "", `#${view}`);
}

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function thumbnail(episode) {
  if (episode.damaged) return element("span", { className: "damaged" }, "damaged");
  if (!episode.hasCamera) return element("span", { className: "no-camera" }, "no camera");
  return element("img", { src: `episodes/${episode.page}.jpg`, alt: "", loading: "lazy" });
}

function line(episode) {
  const href = `episodes/${episode.page}.html`;
  const outcome = element("span", { className: "outcome" }, episode.outcome);
  outcome.dataset.outcome = episode.outcome;
  const meter = element("span", { className: "meter" }, element("i", {}));
  meter.firstChild.style.width = episode.bad ? `max(2px, ${100 * episode.bad}%)` : "0";
  const cells = [
    [element("a", { href, tabIndex: -1 }, thumbnail(episode))],
    [element("a", { href }, episode.id)],
    [episode.source],
    [element("span", { className: episode.task === "none" ? "muted" : "task", title: episode.task }, episode.task)],
    [outcome],
    [episode.length, element("div", { className: "muted" }, `${number(episode.rows)} rows`)],
    [episode.share, meter],
  ];
  return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
}

function sort() {
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  episodes.sort((a, b) => (descending ? -1 : 1) * compare(a[sortKey], b[sortKey]) || compare(a.id, b.id));
  for (const header of headers) {
    const order = descending ? "descending" : "ascending";
    header.setAttribute("aria-sort", header.dataset.sort === sortKey ? order : "none");
  }
}

function matching() {
  const { text, source, outcome, flawed } = form.elements;
  const words = text.value.toLowerCase().split(/\s+/);
  return episodes.filter(
    (episode) =>
      (!source.value || episode.source === source.value) &&
      (!outcome.value || episode.outcome === outcome.value) &&
      (!flawed.checked || episode.bad > 0) &&
      words.every((word) => `${episode.id} ${episode.task}`.toLowerCase().includes(word)),
  );
}

function draw() {
  const found = matching();
  page = Math.min(page, Math.max(0, Math.ceil(found.length / PAGE_LENGTH) - 1));
  const first = page * PAGE_LENGTH;
  const shown = found.slice(first, first + PAGE_LENGTH);
  document.querySelector("#list tbody").replaceChildren(...shown.map(line));
  document.getElementById("count").textContent = found.length
    ? `${number(first + 1)}–${number(first + shown.length)} of ${number(found.length)}`
    : "No episode matches";
  back.disabled = page === 0;
  next.disabled = first + shown.length >= found.length;
}

function turnTo(wanted) {
  page = wanted;
  draw();
  save();
  scrollTo(0, Math.min(scrollY, document.querySelector("main").offsetTop));
}

for (const header of headers) {
  header.addEventListener("click", () => {
    descending = header.dataset.sort === sortKey && !descending;
    sortKey = header.dataset.sort;
    sort();
    turnTo(0);
  });
}
form.addEventListener("input", () => turnTo(0));
form.addEventListener("submit", (event) => event.preventDefault());
back.addEventListener("click", () => turnTo(page - 1));
next.addEventListener("click", () => turnTo(page + 1));
sort();
draw();

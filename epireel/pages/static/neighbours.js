// The links from an episode's page to its neighbours and to the list. They keep the list's filter and order.
"use strict";

const neighbours = (() => {
  const page = document.body.dataset.page;
  const LATEST_MS = 1000;
  // A long list would delay the first picture, so it is loaded after that, or when it is needed.
  let begin;
  const loading = new Promise((resolve) => (begin = resolve)).then(listing.load).catch((error) => {
    tell("trouble", error.message);
    return [];
  });
  const delays = [];
  const listeners = { list: [], links: [] };
  let found = {};
  let amended = {};
  let listed = null;

  // The episode itself need not match the filter: a label may just have changed it.
  async function find() {
    const episodes = await loading;
    const [own, matches, order] = [episodes.find((each) => each.page === page), listing.filter(), listing.order()];
    Object.assign(own ?? {}, amended);
    const ordered = episodes.filter((each) => each === own || matches(each)).sort(order);
    const place = ordered.indexOf(own);
    found = { previous: ordered[place - 1], next: ordered[place + 1] };
    byId("place").textContent = own && matches(own) ? `${place + 1} of ${ordered.length}` : "";
    listed = [ordered, place];
    for (const listener of listeners.list) listener(...listed);
    drawLinks();
  }

  // What the page knows of its own episode is newer than the list. The order stays as it was.
  function amend(entry) {
    amended = entry;
    if (!listed) return;
    Object.assign(listed[0][listed[1]] ?? {}, entry);
    for (const listener of listeners.list) listener(...listed);
  }

  function drawLinks() {
    for (const listener of listeners.links) listener();
    byId("all").href = listing.overview();
    for (const name of ["previous", "next"]) {
      if (found[name]) Object.assign(byId(name), { href: listing.link(found[name]), title: found[name].id });
      else byId(name).removeAttribute("href");
      byId(name).ariaDisabled = String(!found[name]);
    }
  }

  async function leaveFor(link) {
    const isStaying = new URL(link, location).href.split("#")[0] === location.href.split("#")[0];
    if (!isStaying) await Promise.all(delays.map((delay) => delay()));
    address.flush();
    location.assign(link);
  }

  // The address of the "previous" or the "next" episode, if there is one.
  async function linkTo(name) {
    begin();
    await finding;
    return found[name] && listing.link(found[name]);
  }

  // The nearest episode that passes `test`: after this one if `direction` is 1, and before it if that is -1.
  async function nearest(direction, test) {
    begin();
    await finding;
    const [ordered, place] = listed;
    return direction > 0 ? ordered.slice(place + 1).find(test) : ordered.slice(0, Math.max(place, 0)).findLast(test);
  }

  const go = (name) => async () => {
    const link = await linkTo(name);
    if (link) leaveFor(link);
  };
  let finding = find();
  drawLinks();
  setTimeout(begin, LATEST_MS);
  address.onChange(() => (finding = find()));
  shortcuts.add("n p", "go to the next or the previous episode", { n: go("next"), p: go("previous") });
  shortcuts.add("l", "go to the list of episodes", { l: () => leaveFor(listing.overview()) });
  on("click", "nav a[href], #side-list a", (event, link) => {
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    leaveFor(link.href);
  });
  return {
    begin,
    amend,
    drawLinks,
    leaveFor,
    linkTo,
    nearest,
    beforeLeaving: (delay) => delays.push(delay),
    onList: (listener) => listeners.list.push(listener),
    onLinks: (listener) => listeners.links.push(listener),
  };
})();

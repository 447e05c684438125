// The list of episodes, and the filter and the order that the address asks for.
"use strict";

const listing = (() => {
  const FIELD = "field.";
  const SORTS = ["id", "source", "task", "outcome", "seconds", "bad", "findings"];
  const root = document.body.dataset.root;
  const version = new URL(document.currentScript.src).search;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : null);
  const findingCount = (episode) => Object.values(episode.findings).reduce((sum, count) => sum + count, 0);
  let numbers = new Map();
  let parser = null;

  // What the filter by findings takes, beside a check's name.
  const STATES = {
    spoiling: (episode) => episode.spoiled > 0,
    any: (episode) => findingCount(episode) > 0,
    none: (episode) => episode.standing === "checked" && !findingCount(episode),
    "out of date": (episode) => episode.standing === "out of date",
    "not checked": (episode) => episode.standing === "not checked",
  };
  const findingTest = (name) => own(STATES, name) ?? ((episode) => own(episode.findings, name) !== null);

  // What a menu of the overview calls the episode's value.
  function choice(episode, name) {
    if (name.startsWith(FIELD)) return String(own(episode.fields, name.slice(FIELD.length)) ?? "none");
    return name === "excluded" ? (episode.excluded ? "yes" : "no") : episode[name];
  }

  const query = () => conditions.compile(address.get("text") ?? "", window.listedColumns);

  // A word is looked for in the id, the task, the fields' values and the findings' names.
  function textTest() {
    const { words, test } = query();
    return (episode) => {
      if (!test(numbers.get(episode.id))) return false;
      const text = words.length ? [episode.id, episode.task, ...Object.values(episode.fields), ...Object.keys(episode.findings)].join(" ").toLowerCase() : "";
      return words.every((word) => text.includes(word));
    };
  }

  // Call it once the list is loaded.
  function filter() {
    const tests = address.entries().flatMap(([name, value]) => {
      if (name === "text") return numbers.size ? [textTest()] : [];
      if (name === "flawed") return [(episode) => episode.bad > 0];
      if (name === "findings" && value) return [findingTest(value)];
      const isMenu = name.startsWith(FIELD) || ["source", "outcome", "excluded"].includes(name);
      return isMenu && value ? [(episode) => choice(episode, name) === value] : [];
    });
    return (episode) => tests.every((test) => test(episode));
  }

  const sortKey = () => (SORTS.includes(address.get("sort")) ? address.get("sort") : "id");

  function order() {
    const [key, sign, check] = [sortKey(), address.get("descending") ? -1 : 1, address.get("findings")];
    const counts = [(each) => own(each.findings, check) ?? 0, (each) => each.spoiled, findingCount];
    const byFindings = (a, b) => counts.reduce((found, count) => found || count(a) - count(b), 0);
    const byKey = key === "findings" ? byFindings : (a, b) => compare(a[key], b[key]);
    // The collator treats run_01 and run_1 as equal.
    return (a, b) => sign * byKey(a, b) || compare(a.id, b.id) || (a.id > b.id) - (a.id < b.id);
  }

  // Loaded as a script, since a page from disk cannot fetch. The address is new each time, to bypass the cache.
  async function load() {
    parser ??= loadScript(`${root}conditions.js${version}`);
    await Promise.all([parser, loadScript(`${root}episodes.js?t=${Date.now()}`)]);
    numbers = new Map(window.listedEpisodes.map((episode, number) => [episode.id, number]));
    return window.listedEpisodes;
  }

  const noteVisit = () => document.body.dataset.page && kept.set("visited", document.body.dataset.page);
  noteVisit();
  addEventListener("pageshow", noteVisit);

  const file = (episode, suffix) => `${root}episodes/${episode.page}.${suffix}?v=${episode.version}`;
  return {
    FIELD,
    choice,
    filter,
    findingTest,
    hasFindings: (episode) => findingCount(episode) > 0,
    problem: () => (numbers.size ? query().problem : null),
    sortKey,
    order,
    load,
    thumbnail: (episode) => file(episode, "jpg"),
    link: (episode) => file(episode, "html") + address.carried(),
    overview: () => `${root}index.html${address.carried()}`,
  };
})();

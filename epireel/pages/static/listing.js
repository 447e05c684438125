// The list of episodes, and the filter and the order that the address asks for.
"use strict";

const listing = (() => {
  const FIELD = "field.";
  const SORTS = ["id", "source", "task", "outcome", "seconds", "bad"];
  const TESTS = {
    "=": (order) => order === 0,
    "!=": (order) => order !== 0,
    "<": (order) => order < 0,
    "<=": (order) => order <= 0,
    ">": (order) => order > 0,
    ">=": (order) => order >= 0,
  };
  const root = document.body.dataset.root;
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  const field = (episode, name) => (Object.hasOwn(episode.fields, name) ? episode.fields[name] : null);

  // What a menu of the overview calls the episode's value.
  function choice(episode, name) {
    if (name.startsWith(FIELD)) return String(field(episode, name.slice(FIELD.length)) ?? "none");
    return name === "excluded" ? (episode.excluded ? "yes" : "no") : episode[name];
  }

  // A word of the id, the task or a field's value, or a comparison with a field, such as score>3.
  function wordTest(word) {
    const [, name, sign, text] = word.match(/^([^<>=!]+)(!=|<=|>=|<|>|=)(.+)$/) ?? [];
    const lower = word.toLowerCase();
    return (episode) => {
      const value = name ? field(episode, name) : null;
      if (value !== null) return TESTS[sign](compare(value, typeof value === "number" ? Number(text) : text));
      return [episode.id, episode.task, ...Object.values(episode.fields)].join(" ").toLowerCase().includes(lower);
    };
  }

  function filter() {
    const tests = address.entries().flatMap(([name, value]) => {
      if (name === "text") return value.split(/\s+/).filter(Boolean).map(wordTest);
      if (name === "flawed") return [(episode) => episode.bad > 0];
      const isMenu = name.startsWith(FIELD) || ["source", "outcome", "excluded"].includes(name);
      return isMenu && value ? [(episode) => choice(episode, name) === value] : [];
    });
    return (episode) => tests.every((test) => test(episode));
  }

  const sortKey = () => (SORTS.includes(address.get("sort")) ? address.get("sort") : "id");

  function order() {
    const [key, sign] = [sortKey(), address.get("descending") ? -1 : 1];
    // The collator treats run_01 and run_1 as equal.
    return (a, b) => sign * compare(a[key], b[key]) || compare(a.id, b.id) || (a.id > b.id) - (a.id < b.id);
  }

  // Loaded as a script, since a page from disk cannot fetch. The address is new each time, to bypass the cache.
  function load() {
    return new Promise((resolve, reject) => {
      const script = Object.assign(document.createElement("script"), { src: `${root}episodes.js?t=${Date.now()}` });
      script.onload = () => resolve(window.listedEpisodes);
      script.onerror = () => reject(new Error("The list of episodes, episodes.js, could not be loaded."));
      document.head.append(script);
    });
  }

  const file = (episode, suffix) => `${root}episodes/${episode.page}.${suffix}?v=${episode.version}`;
  return {
    FIELD,
    choice,
    filter,
    sortKey,
    order,
    load,
    thumbnail: (episode) => file(episode, "jpg"),
    link: (episode) => file(episode, "html") + address.carried(),
    overview: () => `${root}index.html${address.carried()}`,
  };
})();

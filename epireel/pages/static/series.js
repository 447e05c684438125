// The numbers behind an episode's page. pages/plots.py packs them: the first block is in the page, the others are scripts.
"use strict";

const series = (() => {
  const listeners = [];
  let packed, unpacked, asked, given;

  function unpack(text) {
    const letters = atob(text);
    const bytes = new Uint8Array(letters.length);
    for (let place = 0; place < bytes.length; place++) bytes[place] = letters.charCodeAt(place);
    return new Float32Array(bytes.buffer);
  }

  async function load(number) {
    const [from, into] = [given, packed];
    let [block, first] = [0, 0];
    while (first + from.counts[block] <= number) first += from.counts[block++];
    if (asked.has(block)) return;
    asked.add(block);
    try {
      const texts = await loadScript(from.addresses[block - 1], () => window.loadedSeries);
      window.loadedSeries = null;
      texts.forEach((text, place) => into.set(first + place, text));
      for (const listener of listeners) listener();
    } catch {
      if (from === given) tell("no-plots", "Some values could not be loaded. Reload the page, or write the report again.");
    }
  }

  // Undefined until its block has arrived. Then the listeners are called.
  function get(number) {
    if (packed.has(number)) {
      unpacked.set(number, unpack(packed.get(number)));
      packed.delete(number);
    }
    if (!unpacked.has(number)) load(number);
    return unpacked.get(number);
  }

  function reset(data) {
    [given, packed, unpacked, asked] = [data, new Map(data.first.entries()), new Map(), new Set()];
  }

  // Four digits, as far as that is short.
  function format(value) {
    if (value === undefined) return "…";
    if (!Number.isFinite(value)) return "–";
    const size = Math.abs(value);
    if (size >= 1e7 || (size > 0 && size < 1e-3)) return value.toExponential(1);
    return String(size >= 1000 ? Math.round(value) : size < 1 ? Number(value.toFixed(4)) : Number(value.toPrecision(4)));
  }

  // How many of the ascending values are at most `limit`.
  function countUpTo(values, limit) {
    let [low, high] = [0, values.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (values[middle] <= limit) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  return { get, reset, format, countUpTo, onArrival: (listener) => listeners.push(listener) };
})();

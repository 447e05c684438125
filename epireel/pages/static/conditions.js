// The list's filter: plain words, and conditions that select what `--where` does. It follows schema/conditions.py, and a
// test compares the two. What it cannot answer as they would is an error. listing.js loads it.
"use strict";

const conditions = (() => {
  const SIGN = "(!=|<=|>=|=|<|>)";
  const WHOLE = new RegExp(`^([^=<>!]+?)( *)${SIGN}(.*)$`, "s");
  const QUOTED = /^(?:"([^"]*)"?|'([^']*)'?)/;
  const COMPARISONS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
  const MONTHS = "january february march april may june july august september october november december".split(" ");
  const MOST_WORDS_OF_A_VALUE = 60;
  const LONGEST_FILTER = 2000;
  const EXAMPLES = 5;

  class Refusal extends Error {}
  const refuse = (message) => {
    throw new Refusal(message);
  };

  // One test of a character for each part of the glob, and null for a star.
  function globParts(glob) {
    return [...glob.matchAll(/\[(!|(?!!))(\][^\]]*|[^\]]+)\]|./gsu)].map(([whole, not, set]) => {
      if (set === undefined) return whole === "*" ? null : (each) => whole === "?" || each === whole;
      const ranges = [...set.matchAll(/(.)(?:-(.))?/gsu)].map(([, from, to]) => [from, to ?? from].map((end) => end.codePointAt(0)));
      return (each) => ranges.some(([from, to]) => from <= each.codePointAt(0) && each.codePointAt(0) <= to) !== Boolean(not);
    });
  }

  // Not a regular expression, which a few stars could keep busy for minutes. A glob also matches itself.
  function globTest(glob) {
    if (!/[*?[]/.test(glob)) return (text) => text === glob;
    const parts = globParts(glob);
    return (text) => {
      const letters = [...text];
      let [part, at, star, resume] = [0, 0, -1, 0];
      while (at < letters.length) {
        if (parts[part] === null) [star, resume] = [part++, at];
        else if (parts[part]?.(letters[at])) [part, at] = [part + 1, at + 1];
        else if (star >= 0) [part, at] = [star + 1, ++resume];
        else return text === glob;
      }
      return parts.slice(part).every((each) => each === null) || text === glob;
    };
  }

  // As Python's float() reads it, or null.
  function parseNumber(typed) {
    const text = typed.trim().toLowerCase().replace(/(?<=\d)_(?=\d)/g, "");
    if (/^[+-]?(inf|infinity)$/.test(text)) return text[0] === "-" ? -Infinity : Infinity;
    return /^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan)$/.test(text) ? Number(text) : null;
  }

  // In the catalog's form: 2026-06-02, 2026-06 or 2026. Null for another spelling, or one that may mean two days.
  function parseDate(typed) {
    const [text, now] = [typed.trim().toLowerCase(), new Date()];
    const daysAgo = ["today", "yesterday"].indexOf(text);
    now.setDate(now.getDate() - daysAgo);
    const forms = [
      /^(?<year>\d{4})(?:[-._/]?(?<month>\d\d))?$/,
      /^(?<year>\d{4})(?<month>\d\d)(?<day>\d\d)$/,
      /^(?<year>\d{4})(?<mark>[-._/])(?<month>\d\d?)\k<mark>(?<day>\d\d?)$/,
      /^(?<day>\d\d?)\.(?<month>\d\d?)\.(?<year>\d{4})$/,
      /^(?:(?<day>\d\d?) +)?(?<month>[a-z]+) +(?<year>\d{4})$/,
      /^(?<month>[a-z]+) +(?<day>\d\d?),? +(?<year>\d{4})$/,
    ];
    const recent = { year: now.getFullYear(), month: now.getMonth() + 1, day: now.getDate() };
    let { year, month, day } = daysAgo >= 0 ? recent : (forms.map((form) => text.match(form)).find(Boolean)?.groups ?? {});
    if (/^[a-z]+$/.test(month ?? "")) month = 1 + MONTHS.findIndex((name) => [name, name.slice(0, 3)].includes(month));
    const date = new Date(Date.UTC(year, (month ?? 1) - 1, day ?? 1));
    if (!(year >= 1000) || date.getUTCMonth() !== (month ?? 1) - 1) return null;
    return date.toISOString().slice(0, day ? 10 : month ? 7 : 4);
  }

  const requireDate = (text) => parseDate(text) ?? refuse(`“${text}” is not a date that the list can read. Write it as 2026-06-02.`);
  const isNumeric = (column) => ["integer", "float"].includes(column.kind);

  // JavaScript orders texts by their UTF-16 units, and Python by their characters.
  const ordered = (text) => text.replace(/[\ud800-\udfff]/g, "\uffff\uffff$&");

  function editDistance(a, b) {
    let line = [...Array(b.length + 1).keys()];
    for (const [i, letter] of [...a].entries()) {
      const next = [i + 1];
      for (let j = 0; j < b.length; j++) next.push(Math.min(next[j] + 1, line[j + 1] + 1, line[j] + (letter !== b[j])));
      line = next;
    }
    return line[b.length];
  }

  function requireColumn(columns, name) {
    const column = columns.find((each) => each.name === name);
    if (column) return column.texts ? column : refuse(`The list does not hold the column ${name}. Use --where in a command.`);
    if (/^(findings?|checks?)$/i.test(name)) refuse(`There is no column “${name}”. Choose a finding in the menu “findings”.`);
    const names = columns.filter((each) => each.texts).map((each) => each.name);
    const apart = (other) => editDistance(name.toLowerCase(), other.toLowerCase()) / Math.max(name.length, other.length);
    const [nearest] = names.filter((other) => apart(other) <= 0.5).sort((a, b) => apart(a) - apart(b));
    refuse(`There is no column “${name}”. ${nearest ? `Did you mean “${nearest}”? ` : ""}Available: ${names.join(", ")}.`);
  }

  function matching(column, typed) {
    const glob = typed.normalize("NFC");
    const globs = [...(column.synonyms.find((names) => names.includes(glob)) ?? [glob])];
    if (column.kind === "boolean" && /^(true|false|none)$/i.test(glob)) globs.push(glob.toLowerCase());
    const tests = globs.map(globTest);
    return column.texts.map((text) => tests.some((test) => test(text ?? "none")));
  }

  function compared(column, { name, sign, value }) {
    let [wanted, read] = [ordered(value.trim()), ordered];
    if (isNumeric(column)) {
      wanted = parseNumber(value) ?? refuse(`${name} holds numbers, and “${value}” is not a number.`);
      read = column.kind === "integer" ? BigInt : parseNumber;
    } else if (name === "date") {
      wanted = requireDate(value);
      read = (text) => text.slice(0, wanted.length); // a month is compared as a whole
    } else if (!["id", "recording", "source_folder"].includes(name) && /^\s*-?\p{Nd}+(\.\p{Nd}*)?\s*$/u.test(value)) {
      refuse(`${name} holds text, in which 10 comes before 9, so ${name}${sign}${value} is refused.`);
    }
    return column.texts.map((text) => text !== null && COMPARISONS[sign](read(text), wanted));
  }

  // For each of the column's distinct values.
  function holds(column, condition) {
    const { name, sign, value } = condition;
    if (sign in COMPARISONS) return compared(column, condition);
    let equal = matching(column, value);
    if (name === "date" && !equal.includes(true) && value !== "none" && !/[*?[]/.test(value)) {
      equal = matching(column, `${requireDate(value)}*`);
    }
    const number = isNumeric(column) ? parseNumber(value) : null;
    const isNumber = (text) => number !== null && text !== null && parseNumber(text) === number;
    return column.texts.map((text, n) => (equal[n] || isNumber(text)) === (sign === "="));
  }

  // A value without quotes takes in the words after it, if that makes a date or a value that some episode has.
  function unquotedValue(rest, column, sign) {
    const ends = [];
    for (const word of rest.matchAll(/\S+/g)) {
      if (ends.length && (/[=<>]|^--where$/.test(word[0]) || ends.length >= MOST_WORDS_OF_A_VALUE)) break;
      ends.push(word.index + word[0].length);
    }
    const [first = "", ...longer] = ends.map((end) => rest.slice(0, end));
    const fits = (text) => (column.name === "date" ? parseDate(text) : !(sign in COMPARISONS) && matching(column, text).includes(true));
    return longer.findLast(fits) ?? first;
  }

  function parse(typed, columns) {
    const [words, found] = [[], []];
    const spaced = columns.map((each) => each.name).filter((name) => name.includes(" ")).sort((a, b) => b.length - a.length);
    const start = new RegExp(`^(${[...spaced.map((name) => name.replaceAll(".", "\\.")), "[^\\s=<>!]+"].join("|")}) *${SIGN} *`);
    for (let rest = typed; (rest = rest.replace(/^(\s|--where(=|\s|$))*/, "")); ) {
      const [quoted, begun] = [rest.match(QUOTED), rest.match(start)];
      if (begun && !quoted) {
        const [taken, name, sign] = begun;
        rest = rest.slice(taken.length);
        const inQuotes = rest.match(QUOTED);
        const value = inQuotes ? (inQuotes[1] ?? inQuotes[2]) : unquotedValue(rest, requireColumn(columns, name), sign);
        found.push({ name, sign, value });
        rest = rest.slice((inQuotes?.[0] ?? value).length);
        continue;
      }
      const [taken] = quoted ?? rest.match(/^\S+/);
      const text = quoted ? (quoted[1] ?? quoted[2]) : taken;
      const [, name, gap, sign, value] = text.match(WHOLE) ?? [];
      if (sign) found.push({ name: name.trim(), sign, value: gap ? value.trim() : value });
      else if (/^(!=|[=<>])/.test(text)) refuse(`“${text}” needs a column before its sign, as in outcome=success or frames>100.`);
      else words.push(text.normalize("NFC").toLowerCase());
      rest = rest.slice(taken.length);
    }
    return [words, found];
  }

  function examples(column) {
    const values = column.texts.map((text) => text ?? "none").sort(new Intl.Collator("en", { numeric: true }).compare);
    const shown = values.length <= EXAMPLES ? values : [...values.slice(0, EXAMPLES - 2), "...", ...values.slice(-2)];
    return `Values of ${column.name} include: ${shown.join(", ")}.`;
  }

  // Gives the `words`, and `test`, which takes an episode's number in the list. `problem` says why none can pass.
  function compile(typed, columns) {
    try {
      if (typed.length > LONGEST_FILTER) refuse(`The filter is over the limit of ${LONGEST_FILTER} characters.`);
      const [words, found] = parse(typed, columns);
      const groups = new Map(); // conditions with = on one column are alternatives
      for (const each of found) {
        const key = each.sign === "=" ? each.name : each;
        groups.set(key, [...(groups.get(key) ?? []), each]);
      }
      const tests = [...groups.values()].map((group) => {
        const column = requireColumn(columns, group[0].name);
        const passes = group.map((each) => holds(column, each)).reduce((a, b) => a.map((each, n) => each || b[n]));
        const named = group.map(({ name, sign, value }) => name + sign + value).join(" or ");
        if (!passes.includes(true)) refuse(`No episode matches ${named}. ${examples(column)}`);
        return (number) => passes[column.codes[number] ?? 0];
      });
      return { words, test: (number) => tests.every((test) => test(number)), problem: null };
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      return { words: [], test: () => false, problem: error.message };
    }
  }

  return { compile };
})();

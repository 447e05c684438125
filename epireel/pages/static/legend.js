// A plot's legend: a row for each name and a column for each role, with the present values. Each cell is a switch.
"use strict";

const legend = (() => {
  const off = new Set(kept.get("lines") ?? []); // also for the next episode
  const keyOf = (plot, line) => JSON.stringify([plot.title, line.label, line.role]);
  const isOn = (plot, line) => !off.has(keyOf(plot, line));

  // From the latest reply at or before the row, as a robot would have had it. Between two steps it is interpolated.
  function inForce(line, values, row) {
    const chunks = chunksOf(line);
    if (!chunks) return undefined;
    const { requests, firsts, rows } = chunks;
    const latest = series.countUpTo(requests, row) - 1;
    for (let at = firsts[latest]; at < firsts[latest + 1]; at++) {
      if (rows[at] === row) return values[at];
      if (rows[at] > row && at > firsts[latest]) {
        return values[at - 1] + ((values[at] - values[at - 1]) * (row - rows[at - 1])) / (rows[at] - rows[at - 1]);
      }
    }
    return NaN;
  }

  // Chunk n has the values from firsts[n] up to firsts[n + 1].
  function chunksOf(line) {
    const [requests, lengths, rows] = line.chunks.map(series.get);
    if (!(requests && lengths && rows)) return undefined;
    line.firsts ??= lengths.reduce((firsts, length) => (firsts.push(firsts.at(-1) + length), firsts), [0]);
    return { requests, firsts: line.firsts, rows };
  }

  function reading(line, row) {
    const values = series.get(line.values);
    return series.format(values && line.chunks ? inForce(line, values, row) : values?.[row]);
  }

  function swatch({ colour, isDashed }) {
    const made = element("i", { className: isDashed ? "dashed" : "" });
    made.style.color = colour;
    return made;
  }

  // `cell(lines, ...children)` makes each cell, from the lines that it is about. `outputs` has one for each line.
  function table(plot, cell, corner = "") {
    const [roles, rows] = [[...new Set(plot.lines.map((line) => line.role))], []];
    for (const line of plot.lines) {
      const last = rows.at(-1);
      if (last?.[0].label === line.label && !last.some(({ role }) => role === line.role)) last.push(line);
      else rows.push([line]);
    }
    const made = element("div", { className: "legend" });
    const outputs = new Map(plot.lines.map((line) => [line, element("output", { ariaLive: "off" })]));
    made.style.setProperty("--roles", roles.length);
    const heads = roles.map((role) => {
      const lines = plot.lines.filter((line) => line.role === role);
      return role ? cell(lines, swatch({ ...lines[0], colour: "inherit" }), role) : element("span");
    });
    made.append(element("div", { className: "roles" }, element("b", {}, corner), ...heads));
    for (const lines of rows) {
      const name = Object.assign(cell(lines, swatch(lines[0]), element("span", {}, lines[0].name)), { title: lines[0].label });
      const cells = roles.map((role) => lines.find((line) => line.role === role));
      made.append(element("div", { className: "named" }, name, ...cells.map((line) => (line ? cell([line], outputs.get(line)) : element("span")))));
    }
    return { made, outputs };
  }

  function withSwitches(plot, onSwitch) {
    const switches = new Map();
    const mark = () => switches.forEach((lines, button) => (button.ariaPressed = String(lines.some((line) => isOn(plot, line)))));

    // With Shift, these alone. If they are alone already, all.
    function press(lines, { shiftKey }) {
      const [wasOn, wasAlone] = [lines.some((line) => isOn(plot, line)), plot.lines.every((line) => isOn(plot, line) === lines.includes(line))];
      for (const line of shiftKey ? plot.lines : lines) {
        const isWanted = shiftKey ? wasAlone || lines.includes(line) : !wasOn;
        off[isWanted ? "delete" : "add"](keyOf(plot, line));
      }
      kept.set("lines", [...off]);
      mark();
      onSwitch();
    }

    const { made, outputs } = table(plot, (lines, ...children) => {
      const button = element("button", { onclick: (event) => press(lines, event), title: "Click to hide or show. With Shift: only this" }, ...children);
      if (children[0].localName === "output") button.ariaLabel = `${lines[0].name} ${lines[0].role || "line"}`;
      switches.set(button, lines);
      return button;
    });
    mark();
    return { made, showRow: (row) => outputs.forEach((output, line) => (output.textContent = reading(line, row))) };
  }

  // The values under the pointer.
  function tip(plot, row) {
    const lines = plot.lines.filter((line) => isOn(plot, line));
    const { made, outputs } = table({ lines }, (_, ...children) => element("span", {}, ...children), `row ${row} · ${player.timeOf(row)}`);
    outputs.forEach((output, line) => (output.textContent = reading(line, row)));
    return made;
  }

  return { withSwitches, tip, isOn, chunksOf };
})();

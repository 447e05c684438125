// The plots. Plotly draws the axes and the lines of those in view, and is given numbers only: it would read a name as HTML.
// The cursor lies over its drawing, so that a new row redraws nothing. A plot's x counts rows, and its ticks tell their times.
"use strict";

(() => {
  const MARGIN = { l: 42, r: 8, t: 3, b: 16, pad: 0, autoexpand: false };
  const TICK_PX = 58;
  const MOST_STEPS = 20_000; // of one run's replies in one plot
  const SVG = "http://www.w3.org/2000/svg";
  const charts = new Map(); // by their elements
  const [inView, stale] = [new Set(), new Set()];
  let stage, loading;
  let isDrawing = false;

  // Each run of rows that falls on one pixel keeps its extremes, and a gap stays a gap.
  function thinned(values, start, stop, pixels) {
    const [x, y, step] = [[], [], Math.max(1, Math.floor((stop - start) / pixels))];
    const add = (row, value = values[row]) => (x.push(row), y.push(value));
    const end = Math.min(values.length, Math.ceil(stop) + 1);
    for (let first = Math.max(0, Math.floor(start) - 1); first < end; first += step) {
      let [least, greatest, gap] = [-1, -1, -1];
      for (let row = first, last = Math.min(end, first + step); row < last; row++) {
        if (!Number.isFinite(values[row])) gap = row;
        else if (least < 0) least = greatest = row;
        else if (values[row] < values[least]) least = row;
        else if (values[row] > values[greatest]) greatest = row;
      }
      for (const row of new Set([least, greatest, gap].sort((a, b) => a - b))) if (row >= 0) add(row, row === gap ? NaN : values[row]);
    }
    return { x, y };
  }

  // A line through one point draws nothing, so such points get a dot. So do those of `dots`.
  function traces({ x, y, dots = [], opacity = 1 }, { colour, isDashed }, width, size) {
    const isPoint = (at) => Number.isFinite(x[at] + y[at]);
    const marked = [...dots.filter(isPoint), ...[...x.keys()].filter((at) => isPoint(at) && !isPoint(at - 1) && !isPoint(at + 1))];
    const color = `rgba(${colour.match(/\w\w/g).map((pair) => parseInt(pair, 16))},${opacity})`;
    const line = { x, y, mode: "lines", line: { color, width: isDashed ? 1.2 : width, dash: isDashed ? "3px,2px" : "solid" } };
    const marker = { color, size: dots.length > 80 ? size / 2 : size };
    return marked.length ? [line, { x: marked.map((at) => x[at]), y: marked.map((at) => y[at]), mode: "markers", marker }] : [line];
  }

  // Each reply is a line of its own, from a dot. Where many overlap they are faint, or they would hide the recording.
  function chunked(values, { requests, firsts, rows }, start, stop) {
    const reaches = (n) => rows.subarray(firsts[n], firsts[n + 1]).findLast(Number.isFinite) >= start - 1;
    const visible = [...Array(series.countUpTo(requests, stop)).keys()].filter(reaches);
    const every = Math.ceil(visible.reduce((sum, n) => sum + firsts[n + 1] - firsts[n] + 10, 0) / MOST_STEPS);
    const [x, y, dots] = [[], [], []];
    for (const n of visible.filter((_, place) => place % every === 0)) {
      dots.push(x.length);
      for (let at = firsts[n]; at < firsts[n + 1]; at++) x.push(rows[at]), y.push(Number.isFinite(values[at]) ? values[at] : NaN);
      x.push(NaN), y.push(NaN);
    }
    const covered = dots.reduce((sum, at, n) => sum + x.slice(at, dots[n + 1]).findLast(Number.isFinite) - x[at], 0);
    return { x, y, dots, every, opacity: clamp((2.5 * (stop - start)) / covered || 1, 0.12, 1) };
  }

  // Round times, each at the place among the rows where the episode's clock has it.
  function timeTicks(start, stop, pixels) {
    const seconds = series.get(player.episode.seconds);
    const [first, last] = [seconds[Math.floor(start)], seconds[Math.min(Math.ceil(stop), seconds.length) - 1]];
    const least = ((last - first) * TICK_PX) / pixels || 1;
    const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
    const [tickvals, ticktext] = [[], []];
    for (let n = Math.ceil(first / step); n * step <= last; n++) {
      const row = Math.max(0, series.countUpTo(seconds, n * step) - 1);
      const place = row + ((n * step - seconds[row]) / (seconds[row + 1] - seconds[row]) || 0);
      if (((place - tickvals.at(-1)) / (stop - start)) * pixels < TICK_PX / 2) continue; // in a gap of the clock
      tickvals.push(place);
      ticktext.push(`${Number((n * step).toPrecision(8))} s`);
    }
    return { tickvals, ticktext };
  }

  async function draw(chart) {
    const { plot, drawing, track, shade, note } = chart;
    const [[start, stop], { clientWidth: width, clientHeight: height }] = [zoom.rows(), drawing];
    const lines = plot.lines.filter((line) => legend.isOn(plot, line));
    const found = lines.map((line) => [line, series.get(line.values), line.chunks && legend.chunksOf(line)]);
    chart.isWaiting = found.some(([line, values, chunks]) => !values || (line.chunks && !chunks));
    if (chart.isWaiting || !track.clientWidth) return;
    const points = found.map(([, values, chunks]) => (chunks ? chunked(values, chunks, start, stop) : thinned(values, start, stop, track.clientWidth)));
    const every = Math.max(1, ...points.map((each) => each.every ?? 1));
    const isEmpty = !points.some(({ y }) => y.some(Number.isFinite));
    const axis = { type: "linear", gridcolor: "rgba(136,136,136,0.18)", zeroline: false };
    const figure = {
      width,
      height,
      margin: MARGIN,
      showlegend: false,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { size: 10, color: "#7d8796", family: getComputedStyle(drawing).fontFamily },
      xaxis: { ...axis, range: [start - 0.5, stop - 0.5], tickangle: 0, ...timeTicks(start, stop, track.clientWidth) },
      yaxis: { ...axis, nticks: Math.max(4, Math.round(height / 24)), visible: !isEmpty, exponentformat: "e" },
    };
    // What lies below a reply is wider, so that it still shows where the two agree.
    const isCovered = (n) => lines.slice(n + 1).some((line) => line.chunks);
    const data = points.flatMap((each, n) => traces(each, lines[n], isCovered(n) && !lines[n].chunks ? 3 : 1.5, isCovered(n) ? 8 : 5));
    await Plotly.react(drawing, data, figure, { staticPlot: true, typesetMath: false });
    note.textContent = isEmpty && lines.length ? "no valid values" : every > 1 ? `one reply in ${every} is drawn: zoom in for all` : "";
    track.rows = [start, stop];
    shade.setAttribute("viewBox", `${start} 0 ${stop - start} 1`);
    track.style.setProperty("--start", `${(100 * start) / player.episode.length}%`);
    track.style.setProperty("--scale", player.episode.length / (stop - start));
    showRow(chart, player.shown());
  }

  // One plot at a time, so that keys and pictures come in between. Plotly is large, so it waits for the first picture.
  async function drawStale() {
    if (isDrawing || player.shown() === null) return;
    isDrawing = true;
    try {
      for (let chart; (chart = [...stale].find((each) => inView.has(each))); ) {
        await (loading ??= loadScript(document.body.dataset.root + player.episode.plotly));
        if (!stale.delete(chart)) continue; // the stage was replaced meanwhile
        await draw(chart);
        chart.made.ariaBusy = String(stale.has(chart) || chart.isWaiting);
        await new Promise((resolve) => setTimeout(resolve));
      }
    } catch (error) {
      tell("no-plots", `The plots cannot be drawn. ${error.message}`);
    }
    isDrawing = false;
  }

  function redraw(some = charts.values()) {
    for (const chart of some) {
      stale.add(chart);
      chart.made.ariaBusy = "true";
    }
    drawStale();
  }

  function place(mark, { rows: [start, stop] = [0, player.episode.length] }, row) {
    mark.style.transform = `translateX(${(100 * (row + 0.5 - start)) / (stop - start)}%)`;
  }

  function showRow(chart, row) {
    if (row === null) return;
    place(chart.cursor, chart.track, row);
    chart.legend?.showRow(row);
  }

  const watching = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      const chart = charts.get(target);
      if (!chart) continue;
      inView[isIntersecting ? "add" : "delete"](chart);
      if (!isIntersecting) continue;
      if (!chart.legend) target.append((chart.legend = legend.withSwitches(chart.plot, () => redraw([chart]))).made);
      showRow(chart, player.shown());
    }
    drawStale();
  });
  const resizing = new ResizeObserver((entries) => redraw(entries.flatMap(({ target }) => charts.get(target) ?? [])));

  function chartOf(plot) {
    const [shade, use] = ["svg", "use"].map((name) => document.createElementNS(SVG, name));
    use.setAttribute("href", "#shade");
    shade.setAttribute("preserveAspectRatio", "none");
    shade.setAttribute("viewBox", `0 0 ${player.episode.length} 1`);
    shade.append(use);
    const [cursor, hover] = ["cursor", "hover"].map((className) => element("i", { className }));
    const [drawing, note] = [element("div", { className: "drawing" }), element("span", { className: "muted" })];
    const track = element("div", { className: "track" }, shade, hover, cursor);
    track.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
    const heading = element("h3", { title: plot.title }, plot.title, note);
    const made = element("div", { className: "chart", ariaBusy: "true" }, heading, element("div", { className: "plot" }, drawing, track));
    made.style.setProperty("--names", new Set(plot.lines.map((line) => line.label)).size);
    charts.set(made, { plot, made, drawing, track, shade, note, cursor, hover });
    watching.observe(made);
    resizing.observe(made);
    return made;
  }

  function build() {
    if (stage === byId("stage")) return;
    stage = byId("stage");
    for (const { drawing } of charts.values()) window.Plotly?.purge(drawing);
    for (const each of [watching, resizing]) each.disconnect();
    for (const each of [charts, inView, stale]) each.clear();
    for (const holder of all("[data-plots]")) holder.append(...player.episode.plots[holder.dataset.plots].map(chartOf));
  }

  // The tip stays clear of the pointer, and on the screen.
  on("pointermove", ".plot .track", (event, track) => {
    const [{ plot, hover }, tip, row] = [charts.get(track.closest(".chart")), byId("tip"), tracks.rowAt(track, event.clientX)];
    tip.hidden = event.pointerType !== "mouse" || event.buttons > 0;
    place(hover, track, row);
    if (tip.hidden) return;
    tip.replaceChildren(legend.tip(plot, row));
    const [x, y] = [event.clientX - tip.offsetWidth - 14, event.clientY - tip.offsetHeight / 2];
    tip.style.translate = `${x < 0 ? event.clientX + 14 : x}px ${clamp(y, 0, innerHeight - tip.offsetHeight)}px`;
  });
  for (const type of ["pointerout", "pointerdown", "wheel"]) on(type, ".plot .track", () => (byId("tip").hidden = true));

  player.onShown((row) => {
    for (const chart of inView) showRow(chart, row);
    if (!loading) requestAnimationFrame(() => setTimeout(drawStale));
  });
  player.onReload(build);
  zoom.onChange(redraw);
  series.onArrival(() => {
    for (const chart of inView) showRow(chart, player.shown());
    redraw([...charts.values()].filter(({ isWaiting }) => isWaiting));
  });
  build();
})();

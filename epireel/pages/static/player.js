// An episode's page, in the report and in the viewer. They differ in `pictures`, which another script defines:
// pictures.get(episode, row, tiles, isPlaying) gives { image, rect } or { problem } for each tile.
"use strict";

const player = (() => {
  const NO_ROW = "After the shift, no row has this frame.";
  const offsets = new Map(); // by stream, how many rows ahead to show it, for trying a shift
  const listeners = { move: [], shown: [], reload: [] };
  let episode, stage;
  let wanted = 0;
  let shown = null;
  let playing = null; // when and where playing began
  let isBusy = false;
  let isStale = false;

  const valueAt = (number, row) => series.get(number)?.[row];
  const timeOf = (row) => `${valueAt(episode.seconds, row).toFixed(2)} s`;
  const speed = () => Number(byId("speed").value);
  const withinRows = (row) => clamp(row, 0, episode.length - 1);
  const namesAt = (lanes, row) =>
    lanes.filter(({ spans }) => spans.some(([start, stop]) => start <= row && row < stop)).map(({ name }) => name);

  function tileOf(figure, row) {
    const tile = episode.tiles[figure.dataset.tile];
    const offset = tile.rows === null ? (offsets.get(tile.stream) ?? 0) : 0;
    const width = Math.ceil(figure.offsetWidth * devicePixelRatio) || 1;
    return { ...tile, figure, offset, width, row: tile.rows === null ? withinRows(row + offset) : valueAt(tile.rows, row) };
  }

  function drawTile({ figure, stream, row, frames, offset }, { image, rect, problem }) {
    const [canvas, note] = [figure.querySelector("canvas"), figure.querySelector(".absent")];
    if (image) {
      const [top, left, height, width] = rect ?? [0, 0, image.height, image.width];
      if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
      canvas.getContext("2d").drawImage(image, left, top, width, height, 0, 0, width, height);
    } else canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    Object.assign(note, { hidden: Boolean(image) && row >= 0, textContent: row < 0 ? NO_ROW : (problem ?? "") });
    figure.dataset.stream = figure.querySelector("b").textContent = stream;
    const trial = offset ? ` (${offset > 0 ? "+" : ""}${offset})` : "";
    figure.querySelector("output").textContent = image && row >= 0 ? `frame ${valueAt(frames, row)}${trial}` : "";
  }

  function drawReadings() {
    if (shown === null) return;
    for (const output of all("[role=tabpanel]:not([hidden]) [data-reading]")) {
      output.textContent = series.format(valueAt(Number(output.dataset.reading), shown));
    }
  }

  // A row that a check has found invalid is not good, though nobody has marked it yet.
  function verdictAt(row) {
    const [bad, found] = [episode.bad, episode.spoiled].map((lanes) => [...new Set(namesAt(lanes, row))].join(", "));
    return bad ? ["bad", `bad: ${bad}`] : found ? ["found", `found: ${found}`] : ["good", "good"];
  }

  function drawRow(row) {
    const [verdict, text] = verdictAt(row);
    byId("row").textContent = `row ${row}`;
    byId("time").textContent = timeOf(row);
    byId("verdict").textContent = byId("verdict").title = text;
    byId("verdict").dataset.verdict = stage.dataset.verdict = verdict;
    tell("span", namesAt(episode.spans, row)[0]);
    byId("lanes").style.setProperty("--at", `${(100 * (row + 0.5)) / episode.length}%`);
    shown = row;
    drawReadings();
    for (const listener of listeners.shown) listener(row);
  }

  async function picturesOf(row, tiles) {
    try {
      return { found: tiles.length ? await pictures.get(episode, row, tiles, Boolean(playing)) : [] };
    } catch (error) {
      return { found: tiles.map(() => ({ problem: "No picture" })), trouble: error.message };
    }
  }

  // Pictures and numbers change together, once the pictures have arrived, so that they never disagree.
  async function draw() {
    isStale = true;
    if (isBusy) return;
    isBusy = true;
    while (isStale) {
      isStale = false;
      const [row, asked] = [wanted, episode];
      const tiles = all("figure[data-tile]").flatMap((figure) => (figure.closest("[hidden], [inert]") ? [] : tileOf(figure, row)));
      const slow = setTimeout(() => tell("loading", `Loading row ${row}…`), 200);
      const { found, trouble } = await picturesOf(row, tiles);
      clearTimeout(slow);
      if (asked !== episode) continue;
      tiles.forEach((tile, number) => drawTile(tile, found[number]));
      drawRow(row);
      tell("no-pictures", trouble);
      tell("loading", null);
      neighbours.begin();
    }
    isBusy = false;
  }

  function goTo(row) {
    byId("scrubber").value = wanted = withinRows(row);
    address.set({ row: wanted });
    for (const listener of listeners.move) listener();
    draw();
  }

  function setPlaying(isOn) {
    const wasPlaying = playing;
    playing = isOn ? { since: performance.now(), from: wanted === episode.length - 1 ? 0 : wanted } : null;
    byId("play").textContent = isOn ? "Pause" : "Play";
    if (isOn) advance(playing);
    else if (wasPlaying) goTo(shown ?? wanted);
  }

  function advance(run) {
    if (run !== playing) return;
    const row = run.from + Math.floor(((performance.now() - run.since) / 1000) * episode.rate * speed());
    if (row >= episode.length - 1) return scrubTo(row);
    if (row !== wanted) goTo(row);
    requestAnimationFrame(() => advance(run));
  }

  // It plays on from the present row.
  function chooseSpeed(place) {
    const menu = byId("speed");
    menu.selectedIndex = clamp(place, 0, menu.length - 1);
    address.set({ speed: speed() === 1 ? null : menu.value });
    neighbours.drawLinks();
    if (playing) Object.assign(playing, { since: performance.now(), from: wanted });
  }

  function scrubTo(row) {
    playing = null;
    setPlaying(false);
    goTo(row);
  }

  // While it plays, the row that a person means is the one on the screen.
  const current = () => (playing ? (shown ?? wanted) : wanted);

  function showView(stream) {
    const menu = byId("view");
    if (!menu) return;
    menu.selectedIndex = Math.max(0, [...menu.options].findIndex((option) => option.value === stream));
    const number = episode.tiles.findIndex((tile) => tile.stream === menu.value);
    for (const figure of all("[data-role=view]")) figure.dataset.tile = number;
  }

  function chooseView(stream) {
    address.set({ view: stream });
    neighbours.drawLinks();
    showView(stream);
    draw();
  }

  function followAddress() {
    byId("speed").value = address.get("speed");
    if (!speed()) byId("speed").value = 1;
    showView(address.get("view"));
    scrubTo(Math.floor(Number(address.get("row"))) || 0);
  }

  function readEpisode() {
    episode = JSON.parse(byId("episode").textContent);
    if (stage !== byId("stage")) series.reset(episode.series);
    stage = byId("stage");
    neighbours.amend(episode.listed);
    layout.start();
  }

  // After parts of the page were replaced. Playback continues.
  function reload() {
    readEpisode();
    showView(address.get("view"));
    goTo(wanted);
    for (const listener of listeners.reload) listener();
  }

  const step = (direction) => (event) => scrubTo(current() + direction * (event.shiftKey ? 10 : 1));
  shortcuts.add("← →", "move one row, or ten with Shift", { ArrowLeft: step(-1), ArrowRight: step(1) });
  shortcuts.add("Home End", "go to the first or the last row", { Home: () => scrubTo(0), End: () => scrubTo(Infinity) });
  shortcuts.add("g", "go to a row by its number", { g: () => byId("go").select() });
  shortcuts.add("Space", "play or pause", { " ": () => setPlaying(!playing) });
  const faster = (places) => () => chooseSpeed(byId("speed").selectedIndex + places);
  shortcuts.add("[ ]", "play slower or faster", { "[": faster(-1), "]": faster(1), "<": faster(-1), ">": faster(1) });
  if (byId("view")) {
    const after = ({ options, selectedIndex }) => options[(selectedIndex + 1) % options.length].value;
    shortcuts.add("v", "show another camera beside the tactile frames", { v: () => chooseView(after(byId("view"))) });
  }
  on("input", "#scrubber", (_, scrubber) => scrubTo(scrubber.valueAsNumber));
  on("click", "#play", () => setPlaying(!playing));
  on("change", "#speed", (_, menu) => {
    chooseSpeed(menu.selectedIndex);
    menu.blur();
  });
  on("change", "#view", (_, menu) => {
    chooseView(menu.value);
    menu.blur(); // or the arrow keys would change the menu
  });
  on("change", "#go", (_, input) => {
    if (input.value) scrubTo(Math.floor(input.valueAsNumber));
    input.value = "";
    input.blur();
  });
  address.onChange(followAddress);
  series.onArrival(drawReadings);
  readEpisode();
  followAddress();
  return {
    get episode() {
      return episode;
    },
    current,
    shown: () => shown,
    timeOf,
    offsets,
    draw,
    reload,
    scrubTo,
    onMove: (listener) => listeners.move.push(listener),
    onShown: (listener) => listeners.shown.push(listener),
    onReload: (listener) => listeners.reload.push(listener),
  };
})();

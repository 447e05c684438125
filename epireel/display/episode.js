// One scrubber for an episode's page. A position counts the video's frames, and episode.rows gives each one's row.
"use strict";

const byId = (id) => document.getElementById(id);
const episode = JSON.parse(byId("episode").textContent);
const video = document.querySelector("video"); // null for an episode with no camera
const scrubber = byId("scrubber");
const figures = [...document.querySelectorAll("figure[data-tile]")];
const readings = [...document.querySelectorAll("[data-reading]")];
const last = episode.rows.length - 1;

let wanted = 0;
let sought = null; // the position that the video is on its way to
let playing = null; // when and where playing began

// Pictures and numbers change together, once the video has arrived, so that they never disagree.
function draw(position) {
  const row = episode.rows[position];
  for (const figure of figures) {
    const { rect, frames } = episode.tiles[figure.dataset.tile];
    const [top, left, height, width] = rect;
    const canvas = figure.querySelector("canvas");
    if (!video.error) canvas.getContext("2d").drawImage(video, left, top, width, height, 0, 0, canvas.width, canvas.height);
    figure.querySelector(".absent").hidden = frames[position] >= 0;
    figure.querySelector("output").textContent = frames[position] >= 0 ? `frame ${frames[position]}` : "";
  }
  for (const output of readings) output.textContent = episode.readings[output.dataset.reading][position] ?? "–";
  const reasons = episode.bad
    .filter(({ spans }) => spans.some(([start, stop]) => start <= row && row < stop))
    .map(({ reason }) => reason);
  byId("row").textContent = `row ${row}`;
  byId("time").textContent = `${episode.seconds[position].toFixed(2)} s`;
  byId("verdict").textContent = reasons.length ? `bad: ${reasons.join(", ")}` : "good";
  document.body.classList.toggle("on-bad-row", reasons.length > 0);
  document.body.style.setProperty("--at", `${(100 * (row + 0.5)) / episode.length}%`);
}

function seek() {
  if (!video || video.error) return draw(wanted);
  if (sought !== null || video.readyState < HTMLMediaElement.HAVE_METADATA) return;
  sought = wanted;
  video.currentTime = (sought + 0.5) / episode.videoRate;
}

function goTo(position) {
  scrubber.value = wanted = Math.max(0, Math.min(last, position));
  seek();
}

function nearest(row) {
  const after = episode.rows.findIndex((each) => each >= row);
  if (after <= 0) return after < 0 ? last : 0;
  return row - episode.rows[after - 1] < episode.rows[after] - row ? after - 1 : after;
}

function setPlaying(on) {
  playing = on ? { since: performance.now(), from: wanted === last ? 0 : wanted } : null;
  byId("play").textContent = on ? "Pause" : "Play";
  if (on) advance(playing);
}

function advance(run) {
  if (run !== playing) return;
  const position = run.from + Math.floor(((performance.now() - run.since) / 1000) * episode.playRate);
  if (position !== wanted) goTo(position);
  if (position >= last) setPlaying(false);
  else requestAnimationFrame(() => advance(run));
}

function scrubTo(position) {
  setPlaying(false);
  goTo(position);
}

function followAddress() {
  scrubTo(nearest(Number(new URLSearchParams(location.hash.slice(1)).get("row")) || 0));
}

function withoutVideo() {
  byId("no-video").hidden = false;
  seek();
}

video?.addEventListener("loadedmetadata", seek);
video?.addEventListener("error", withoutVideo);
video?.addEventListener("seeked", () => {
  const arrived = sought;
  sought = null;
  draw(arrived);
  if (arrived !== wanted) seek();
});
scrubber.addEventListener("input", () => scrubTo(scrubber.valueAsNumber));
byId("play").addEventListener("click", () => setPlaying(!playing));
byId("view")?.addEventListener("change", ({ target }) => {
  const { width, height } = document.querySelector(`#frames [data-tile="${target.value}"] canvas`);
  for (const figure of document.querySelectorAll("[data-role=view]")) {
    figure.dataset.tile = target.value;
    figure.dataset.stream = figure.querySelector("b").textContent = target.selectedOptions[0].textContent;
    Object.assign(figure.querySelector("canvas"), { width, height });
  }
  seek();
});
for (const track of document.querySelectorAll(".track")) {
  const follow = (event) => {
    const box = track.getBoundingClientRect();
    scrubTo(nearest(Math.floor(((event.clientX - box.left) / box.width) * episode.length)));
  };
  track.addEventListener("pointerdown", (event) => {
    track.setPointerCapture(event.pointerId);
    follow(event);
  });
  track.addEventListener("pointermove", (event) => track.hasPointerCapture(event.pointerId) && follow(event));
}
document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("select")) return;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (direction) scrubTo(wanted + direction * (event.shiftKey ? 10 : 1));
  else if (event.key === " " && !event.target.matches("button")) setPlaying(!playing);
  else return;
  event.preventDefault();
});
addEventListener("hashchange", followAddress);
followAddress();
if (video?.error) withoutVideo();

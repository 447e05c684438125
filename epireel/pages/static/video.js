// The report's pictures: the tiles of videos that have a frame for each row. player.js says what `pictures` must do.
"use strict";

const pictures = (() => {
  const MOST_OPEN = 2;
  const LONGEST_WAIT_MS = 15000;
  const FIRST_FRAME_MS = 2000;
  const opened = new Map();
  const fault = (name, cause) => new Error(`The video ${name} ${cause}. Reload the page, or write the report again.`);

  function settled(video, type, name) {
    return new Promise((resolve, reject) => {
      const fail = () => reject(fault(name, video.src.startsWith("blob:") ? "is damaged" : "is missing or damaged"));
      if (video.error) fail();
      video.addEventListener(type, resolve, { once: true });
      video.onerror = fail;
    });
  }

  // Keeps `frameTime`: the start of the frame that would be drawn. It stays undefined if the browser does not tell.
  function watchFrames(video) {
    video.requestVideoFrameCallback?.((_, { mediaTime }) => {
      video.frameTime = mediaTime;
      watchFrames(video);
      video.onFrame?.();
    });
  }

  // On a busy machine, "seeked" can come while the video still draws the frame from before the seek.
  async function frameArrived(video, name, start, tolerance) {
    // A video that has just opened may not have reported its first frame yet. Some browsers never do.
    if (video.requestVideoFrameCallback && video.frameTime === undefined && !video.onFrame) {
      await new Promise((resolve) => setTimeout((video.onFrame = resolve), FIRST_FRAME_MS));
    }
    let since = performance.now();
    while (Math.abs(video.frameTime - start) > tolerance) {
      if (document.hidden) since = performance.now(); // a hidden tab reports no frames
      if (performance.now() - since > LONGEST_WAIT_MS) throw fault(name, "did not reach this row");
      await new Promise((resolve) => setTimeout((video.onFrame = resolve), 100));
    }
  }

  // Downloaded whole, since a browser cannot seek in a video if the server does not support Range requests.
  async function download(name) {
    const response = await fetch(name).catch(() => null);
    if (!response?.ok) throw fault(name, response?.status === 404 ? "is missing" : "could not be loaded");
    return URL.createObjectURL(await response.blob());
  }

  async function open(name) {
    const video = element("video", { muted: true, playsInline: true, preload: "auto" });
    if (!video.canPlayType('video/mp4; codecs="avc1.64001f"')) {
      throw new Error("This browser cannot play H.264 video, so it cannot show the frames.");
    }
    watchFrames(video);
    video.src = location.protocol === "file:" ? name : await download(name);
    await settled(video, "loadedmetadata", name);
    return video;
  }

  function close(video) {
    URL.revokeObjectURL(video.src);
    video.removeAttribute("src");
    video.load();
  }

  function videoOf(name) {
    const video = opened.get(name) ?? open(name);
    opened.delete(name); // a map keeps insertion order, so its first entry is the least recently used
    opened.set(name, video);
    for (const old of [...opened.keys()].slice(0, -MOST_OPEN)) {
      opened.get(old).then(close, () => {});
      opened.delete(old);
    }
    return video;
  }

  async function get(episode, row, tiles, isPlaying) {
    const { names, rows, rate } = episode.videos;
    const part = Math.floor(row / rows);
    const video = await videoOf(names[part]);
    if (isPlaying && part + 1 < names.length) videoOf(names[part + 1]).catch(() => {});
    const time = ((row % rows) + 0.5) / rate;
    video.currentTime = time;
    await settled(video, "seeked", names[part]);
    // In its last frame a video ends, and its time may then jump to that frame's end.
    const lead = video.currentTime - time;
    if (lead < -0.4 / rate || lead > (video.ended ? 0.6 : 0.4) / rate) throw fault(names[part], "does not have this row");
    await frameArrived(video, names[part], time - 0.5 / rate, 0.4 / rate);
    return tiles.map(({ rect }) => ({ image: video, rect }));
  }

  return { get };
})();

// The viewer's pictures: the server makes those of one row at a time. player.js says what `pictures` must do.
"use strict";

const pictures = (() => {
  let last = { url: null, found: [] };
  let ahead = null;

  function urlOf(episode, tiles) {
    const asked = tiles.map(({ stream, row, width, figure }) => [stream, Math.max(row, 0), "fullSize" in figure.dataset ? null : width]);
    const query = new URLSearchParams({ arrays: episode.seen.arrays, tiles: JSON.stringify(asked) });
    return `${document.body.dataset.page}/pictures?${query}`;
  }

  // The server makes a block of rows at once, so asking for one row of the next block has it ready in time.
  function readAhead(episode, tiles) {
    const later = (tile) => ({ ...tile, row: Math.min(tile.row + episode.blockRows, episode.length - 1) });
    const previews = tiles.filter(({ figure }) => !("fullSize" in figure.dataset));
    ahead ??= fetch(urlOf(episode, previews.map(later)), { method: "HEAD" })
      .catch(() => {})
      .finally(() => (ahead = null));
  }

  async function get(episode, row, tiles, isPlaying) {
    const url = urlOf(episode, tiles);
    if (url === last.url) return last.found;
    const response = await ask(url).catch((error) => {
      if (error.status === CONFLICT) refresh();
      throw error;
    });
    if (isPlaying) readAhead(episode, tiles);
    const parts = (await response.formData()).getAll("tile");
    const decoded = async (part) => (part instanceof Blob ? { image: await createImageBitmap(part) } : { problem: part });
    const found = await Promise.all(parts.map(decoded));
    for (const { image } of last.found) image?.close();
    last = { url, found };
    return found;
  }

  return { get };
})();

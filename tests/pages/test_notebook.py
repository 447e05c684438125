"""What a notebook shows: summaries, the player, strips and plots."""

import base64
import io
import re
import sys
from html.parser import HTMLParser

import av
import cv2
import numpy as np
import pyarrow as pa
import pytest

import epireel
from epireel.pages import notebook
from epireel.readers.store import Store
from support.commands import command, converted, python
from support.recordings import OLD, karma_episode, number_of, ph2d_file, tag_of
from support.sparse import sparse_store

REACT = f"react/motherboard/{OLD}/episode_000"
KARMA = "karma/20260602/episode_101500_0a1b2c3d"
HOSTILE = '</script><img src=x onerror="alert(1)">$\\nope{$'


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(re.sub(r"<style>.*?</style>|<wbr>", "", shown._repr_html_(), flags=re.DOTALL))
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def files(self, name):
        return [base64.b64decode(attrs["src"].partition(",")[2]) for tag, attrs in self.tags if tag == name]

    def pictures(self):
        return [cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1] for data in self.files("img")]

    def movie(self):
        with av.open(io.BytesIO(self.files("video")[0])) as container:
            context = container.streams.video[0].codec_context
            assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
            return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def tile(movie, column):
    """Of a movie with one line of tiles, each 320 wide."""
    return movie[:, -240:, 320 * column : 320 * (column + 1)]


def marked(movie):
    red, green, _ = movie[:, 22, -4].astype(int).T
    return (red - green > 100).tolist()


@pytest.fixture
def hostile(own_store):
    epireel.label(own_store, episodes=REACT, task=HOSTILE, outcome=HOSTILE, bad=(0, 5), reason=HOSTILE)
    return epireel.open(own_store).select(episodes=REACT)


@pytest.fixture(scope="module")
def sparse_path(tmp_path_factory):
    return sparse_store(tmp_path_factory.mktemp("sparse"))


@pytest.fixture
def sparse(sparse_path):
    return epireel.open(sparse_path)


@pytest.mark.pins
def test_a_store_lists_its_episodes_streams_and_bad_rows(store):
    page = Page(store)
    assert "2 karma, 2 ph2d, 2 react" in page.texts
    assert f"{REACT}|motherboard|300|10.0 s|10.7%" in page.text
    assert "depth_left|depth|48x64|2" in page.text
    assert "tactile_padding|15|ot_loss_L|10|intensity_spikes|7" in page.text
    assert "episodes|0" in Page(store.select(source="none")).text


def test_a_huge_store_is_summarised_from_its_catalog_in_a_few_lines(store, monkeypatch):
    huge = Store(store.opened, store.catalog.take(pa.array(np.arange(100_000) % 6)))
    monkeypatch.setattr(store.opened, "storage", type("Unreachable", (), {"name": "huge"}))
    assert "and 99,990 more episodes" in Page(huge).text
    assert len(huge._repr_html_()) < 12_000


def test_summaries_need_no_matplotlib(store_path):
    code = (
        "import sys, epireel\nsys.modules['matplotlib'] = None\nstore = epireel.open(sys.argv[1])\nep = store[0]\n"
        "print([each._repr_html_()[:4] for each in (store, ep, ep['camera_top'], store.windows(4))])"
    )
    assert python(code, store_path).strip() == str(["<div"] * 4)


def test_info_does_not_load_jinja(store_path):
    code = (
        "import sys\nfrom epireel.cli import cli\ncli(['info', sys.argv[1]], standalone_mode=False)\n"
        "print('jinja2' in sys.modules)"
    )
    assert python(code, store_path).splitlines()[-1] == "False"


def test_control_characters_are_spelled_out(own_store):
    epireel.label(own_store, episodes=REACT, task="left\u202eright", bad=(0, 1), reason="a\u202eb")
    page = Page(epireel.open(own_store)[REACT])
    assert r"left\u202eright" in page.texts
    assert r" a\u202eb" in page.texts
    assert "\u202e" not in page.text


def test_an_episode_shows_its_first_frames_and_its_timeline(store):
    page = Page(store[REACT])
    assert [number_of(picture) for picture in page.pictures()[:5]] == [0, 0, 0, 15, 15]
    assert "intensity_spikes|85:92|ot_loss_L|200:210|tactile_padding|285:300" in page.text
    assert all(note in page.texts for note in store[REACT].record.notes) and "15 frames" in page.text
    assert "state|column|(300, 14)|float32" in page.text


def test_a_stream_shows_frames_from_first_to_last(store):
    page = Page(store[REACT]["view_right"])
    assert number_of(page.pictures()) == [0, 60, 120, 179, 239, 299]
    assert set(tag_of(page.pictures())) == {2}
    assert "row 299| tactile_padding" in page.text


def test_a_summary_names_damage_and_does_not_raise(own_store):
    episode = epireel.open(own_store)[KARMA]
    (own_store / episode.record.chunk_path("camera_top", 0)).unlink()
    for shown in (episode, episode["camera_top"]):
        assert "--repair" in Page(shown).text


def test_windows_list_their_keys_and_what_was_left_out(store):
    page = Page(store.windows(50))
    assert re.search(r"Left out[^|]*state", page.text)
    assert "No window fits in" in page.text
    page = Page(
        store.select(source="karma").windows(4, keys=["camera_top", "state", "task"], offsets={"state": [0, 9]})
    )
    assert (
        "camera_top|rgb|(4, 48, 64, 3)|uint8|state|column|(2, 14)|float32|state_is_pad|task|catalog field" in page.text
    )


def test_text_from_recordings_stays_text(hostile):
    episode, windows = hostile[0], hostile.windows(2, mode="window", skip_bad=False)
    for shown in (hostile, episode, episode["view_left"], episode.show("view_left", stop=3), windows.show(0)):
        page = Page(shown)
        assert HOSTILE in page.text
        assert not any(tag == "script" or "onerror" in attrs for tag, attrs in page.tags)
        assert "mathjax_ignore" in page.tags[0][1]["class"]


@pytest.mark.pins
def test_the_player_aligns_streams_and_marks_bad_rows(store):
    page = Page(store[REACT].show(["view_middle", "tactile_right", "depth_left"], start=80, stop=100))
    movie = page.movie()
    assert number_of(tile(movie, 0)) == list(range(80, 100))
    assert number_of(tile(movie, 1)) == list(range(95, 115))
    assert (set(tag_of(tile(movie, 0))), set(tag_of(tile(movie, 1)))) == ({1}, {4})
    assert marked(movie) == [85 <= row < 92 for row in range(80, 100)]
    assert np.abs(tile(movie, 0)[0, 200, 100, :2].astype(int) - (200, 90)).max() < 12
    near, far = tile(movie, 2)[0, [6, -6], 160].astype(int)
    assert near[0] > near[2] + 80
    assert far[2] > far[0] + 80
    assert "One row in" not in page.text
    assert "scaled" not in page.text


def test_the_player_shows_every_stream_by_default(store):
    shown = store[REACT].show(start=-2)
    assert Page(shown).movie().shape[:3] == (2, 36 + 2 * (22 + 240), 4 * 320)
    assert "rows 298:300: view_left, view_middle, view_right, tactile_left, tactile_right, depth_left" in repr(shown)


def test_a_thinned_episode_says_so_and_hides_no_bad_span(store, monkeypatch):
    monkeypatch.setattr(notebook, "_MOST_VIDEO_FRAMES", 10)
    page = Page(store[REACT].show("view_left"))
    movie = page.movie()
    assert number_of(tile(movie, 0)) == [0, 30, 85, 90, 120, 150, 200, 210, 240, 285]
    assert np.flatnonzero(marked(movie)).tolist() == [2, 3, 6, 9]
    assert "One row in 30 is shown" in page.text


def test_large_noisy_pictures_are_scaled_and_kept_within_the_budget(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (20, 3, 400, 600), np.uint8)
    ph2d_file(tmp_path / "in", datasets={"observation.image.left": noise, "observation.image.right": None})
    episode = converted(tmp_path / "in", tmp_path / "store")[0]
    assert len(Page(episode.show()).files("video")[0]) > 200_000
    monkeypatch.setattr(notebook, "_MOST_VIDEO_BYTES", 100_000)
    page = Page(episode.show())
    assert len(page.files("video")[0]) <= 100_000
    assert "scaled down to at most 480 pixels wide" in page.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": ["camera_tpo"]}, "Did you mean 'camera_top'"),
        ({"keys": ["state"]}, r"plot\(\)"),
        ({"keys": []}, "at least one stream"),
        ({"start": 400}, "has 296 rows"),
        ({"start": 5, "stop": 5}, "start=5, stop=5"),
        ({"stop": 1.5}, "1.5"),
    ],
)
def test_the_player_explains_a_wrong_call(store, arguments, message):
    with pytest.raises(epireel.UsageError, match=message):
        store[KARMA].show(**arguments)


@pytest.mark.pins
def test_a_strip_shows_the_windows_own_rows(store):
    keys = {"view": "view_left", "touch": "tactile_left", "depth": "depth_left"}
    windows = store.select(episodes=REACT).windows(4, 3, 40, "window", False, keys, offsets={"touch": [-1, 0]})
    page = Page(windows.show(2))
    pictures = page.pictures()
    assert number_of(pictures[:6]) == [80, 83, 86, 89, 79 + 15, 80 + 15]
    assert "row 83|row 86| intensity_spikes|row 89| intensity_spikes" in page.text
    assert len(pictures) == 10
    near, far = pictures[-1][[3, -3], 50].astype(int)
    assert near[0] > near[2] + 80
    assert far[2] > far[0] + 80


def test_a_long_strip_is_thinned_and_an_absent_stream_is_named(store):
    windows = store.select(source="karma").windows(31, keys=["camera_top"])
    page = Page(windows.show(0))
    assert number_of(page.pictures()) == list(range(0, 31, 2))
    assert "16 of 31 frames" in page.text
    page = Page(store.windows(2, keys=["view_left"], optional="view_left").show(0))
    assert re.search(r"view_left: .* zeros", page.text)


def test_a_strip_explains_a_wrong_call(store):
    with pytest.raises(epireel.UsageError, match="no pictures"):
        store.windows(4, keys=["bad"]).show(0)
    with pytest.raises(IndexError, match="no window 9999"):
        store.select(source="karma").windows(4).show(9999)


def test_plot_without_matplotlib_says_how_to_install_it(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(epireel.EpireelError, match="pip install matplotlib"):
        store[0].plot()


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes[1:]}


def lines(axes):
    return {line.get_label(): line.get_ydata() for line in axes.lines}


@pytest.mark.heavy
def test_a_plot_has_state_and_shifted_tactile_scalars_with_named_bad_spans(store):
    figure = store[REACT].plot()
    drawn = panels(figure)
    assert list(drawn) == ["state: left", "state: right", "tactile_left", "tactile_right"]
    assert lines(drawn["state: left"])["left_x"].tolist() == list(range(300))
    assert lines(drawn["tactile_left"])["intensity"][:285].tolist() == list(range(15, 300))
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert names == ["segments", "intensity_spikes", "ot_loss_L", "tactile_padding"]
    for axes in drawn.values():
        shaded = [tuple(shade.get_paths()[0].get_extents().intervalx) for shade in axes.collections]
        assert shaded == [(84.5, 91.5), (199.5, 209.5), (284.5, 299.5)]


@pytest.mark.heavy
def test_a_plot_has_spans_and_derived_columns(own_store):
    epireel.label(own_store, episodes=KARMA, span=[(10, 50), (70, 80), (50, 70)], text=["reach", "reach", "grasp"])
    epireel.add_column(own_store, "reward", lambda episode: np.arange(len(episode)) / 2, progress=False)
    figure = epireel.open(own_store)[KARMA].plot()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][1:3] == ["span reach", "span grasp"]
    reach = [tuple(path.get_extents().intervalx) for path in figure.axes[0].collections[1].get_paths()]
    assert reach == [(9.5, 49.5), (69.5, 79.5)]
    assert lines(panels(figure)["reward"])["reward"][:4].tolist() == [0, 0.5, 1, 1.5]


def test_summaries_show_exclusion_fields_and_spans(own_store):
    epireel.label(own_store, episodes=KARMA, exclude=True, fields={"operator": HOSTILE}, span=(3, 9), text="reach")
    store = epireel.open(own_store)
    for shown in (store, store[KARMA]):
        assert f"excluded|operator: {HOSTILE}" in Page(shown).text
    assert "excluded|1" in Page(store).text
    assert "span reach|3:9" in Page(store[KARMA]).text


@pytest.mark.heavy
def test_invalid_values_are_not_drawn(tmp_path):
    (karma_episode(tmp_path / "in") / "right.mcap").unlink()
    drawn = panels(converted(tmp_path / "in", tmp_path / "store")[0].plot())
    assert not drawn["state: right"].lines
    assert [text.get_text() for text in drawn["state: right"].texts] == ["no valid values"]
    # The first command comes at 0.15 s, between rows 4 and 5.
    np.testing.assert_equal(lines(drawn["action: left"])["left_joint_0"][3:7], [np.nan, np.nan, 0, 0])


@pytest.mark.heavy
def test_a_wide_state_leaves_out_its_zeros_and_becomes_a_heat_map(store, tmp_path):
    (axes,) = panels(store.select(source="ph2d")[0].plot(["state"])).values()
    assert {name: values.tolist() for name, values in lines(axes).items()} == {"right_wrist_x": list(range(40))}
    assert "127 of 128 values" in axes.get_title("right")
    state = np.zeros((20, 128), np.float32)
    state[:, 30:64] = np.arange(20)[:, None] * np.arange(1, 35)
    state[7, 30] = np.inf
    ph2d_file(tmp_path / "in", datasets={"observation.state": state})
    figure = converted(tmp_path / "in", tmp_path / "store")[0].plot("state")
    levels = figure.axes[1].images[0].get_array()
    assert np.argwhere(levels.mask).tolist() == [[0, 7]]
    np.testing.assert_allclose(levels[1:], np.tile(np.arange(20) / 19, (33, 1)))
    names = [label.get_text() for label in figure.axes[1].get_yticklabels()]
    assert names[:3] == ["right_wrist", "right_palm", "right_thumb"]  # the lone unused slot between has no room
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_a_plot_does_not_read_text_as_mathematics(hostile):
    figure = hostile[0].plot(["tactile_left_area"])
    assert HOSTILE in figure.axes[0].get_title("left")
    assert figure._repr_png_().startswith(b"\x89PNG")  # \nope is no command, so parsing it would raise


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("keys", "message"), [(["stat"], "Did you mean 'state'"), (["camera_top"], r"show\(\)"), ([], "at least one")]
)
def test_a_plot_explains_a_wrong_key(store, keys, message):
    with pytest.raises(epireel.UsageError, match=message):
        store[KARMA].plot(keys)


@pytest.mark.parametrize(
    ("name", "cameras", "width"), [("test/no_camera", 0, 2), ("test/no_state", 1, 0), ("test/neither", 0, 0)]
)
def test_summaries_and_info_need_no_camera_or_state(sparse, sparse_path, name, cameras, width):
    page, alone = Page(sparse[name]), sparse.select(episodes=name)
    assert len(page.pictures()) == cameras
    assert "slip|5:8" in page.text
    assert f"state|column|(20, {width})" in page.text
    assert f"{name}|20|2.0 s|15.0%" in Page(alone).text
    assert ("Streams" in Page(alone).texts) == bool(cameras)
    assert "15 from 1 episode" in Page(alone.windows(2, step=1)).texts
    info = command("info", sparse_path, "--episodes", name)
    assert "1 episode, 20 rows (3 bad)" in info
    assert ("HxW" in info) == bool(cameras)


@pytest.mark.parametrize("name", ["test/no_camera", "test/neither"])
def test_with_no_camera_show_says_that_there_is_nothing_to_play(sparse, name):
    with pytest.raises(epireel.UsageError, match=rf"{name} has no camera.*plot\(\)"):
        sparse[name].show()
    with pytest.raises(epireel.UsageError, match="no pictures"):
        sparse.select(episodes=name).windows(2).show(0)


def test_with_no_state_show_plays_the_camera(sparse):
    assert number_of(tile(Page(sparse["test/no_state"].show()).movie(), 0)) == list(range(20))
    assert number_of(Page(sparse.select(episodes="test/no_state").windows(2).show(0)).pictures()) == [0, 1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "titles"), [("test/no_camera", ["state"]), ("test/no_state", []), ("test/neither", [])]
)
def test_a_plot_has_the_timeline_and_whatever_values_there_are(sparse, name, titles):
    figure = sparse[name].plot()
    assert list(panels(figure)) == titles
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["segments", "slip"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_a_state_of_no_width_plots_as_empty_when_asked_for(sparse):
    assert [text.get_text() for text in panels(sparse["test/neither"].plot("state"))["state"].texts] == [
        "no valid values"
    ]

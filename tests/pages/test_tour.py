"""examples/tour.ipynb, and what only a real Jupyter kernel can show."""

import base64
import json
import re
import sys

import pytest

from support.shared import REPOSITORY

TOUR = REPOSITORY / "examples" / "tour.ipynb"
OLD_EPISODE = "react/press_cube/2026-05-10/episode_000"
PLOTTING_WAYS = {
    "before-pyplot": "import sys\nassert 'matplotlib.pyplot' not in sys.modules\nep.plot()",
    "with-pyplot": "import matplotlib.pyplot as plt\nplt.close(plt.figure())\nep.plot()",
    "inline-magic": "%matplotlib inline\nep.plot()",
    "kept-quiet": "figure = ep.plot()",
}
TYPED = ['ep["tactile_l', 'store["ph2d/002', 'signals["camera_t']


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """Each cell's outputs by its id, and the completions of TYPED, from one kernel of this interpreter."""
    import nbformat
    from nbclient import NotebookClient

    home = tmp_path_factory.mktemp("jupyter")
    (kernel := home / "kernels" / "tour").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "tour", "language": "python"}))
    notebook = nbformat.read(TOUR, as_version=4)
    extra = PLOTTING_WAYS | {"signals": "signals = store[0].signals"}
    notebook.cells[-1:-1] = [nbformat.v4.new_code_cell(code, id=name) for name, code in extra.items()]
    completions = {}

    async def complete(cell, **_):
        for typed in TYPED if cell.id == "signals" else ():
            reply = await client.kc.complete(typed, reply=True, timeout=120)
            completions[typed] = reply["content"]["matches"]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(home))
        patch.delenv("MPLBACKEND", raising=False)
        resources = {"metadata": {"path": str(home)}}
        client = NotebookClient(notebook, kernel_name="tour", resources=resources, on_cell_executed=complete)
        client.execute()
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}, completions


@pytest.fixture
def outputs(tour):
    return tour[0]


def shown(outputs, media_type):
    return [output["data"][media_type] for output in outputs if media_type in output.get("data", {})]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_the_tour_is_kept_without_outputs_and_uses_only_public_names():
    cells = [cell for cell in json.loads(TOUR.read_text())["cells"] if cell["cell_type"] == "code"]
    assert cells
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    code = "\n".join("".join(cell["source"]) for cell in cells)
    assert set(re.findall(r"\bepireel\.(\w+)", code)) == {"convert", "open", "label", "replay"}
    assert "._" not in code


@pytest.mark.heavy
def test_no_cell_fails_or_warns(outputs):
    everything = [output for each in outputs.values() for output in each]
    assert {output.output_type for output in everything} <= {"stream", "execute_result"}
    assert "Warning" not in printed(everything)


@pytest.mark.heavy
def test_convert_and_replay_run_in_the_kernels_event_loop_with_progress_bars(outputs):
    assert re.search(r"100%\|.*\| 6/6", printed(outputs["convert"]))
    assert "6 converted, 0 skipped, 0 failed" in shown(outputs["convert"], "text/plain")[0]
    # Two episodes of 148 rows give five requests each, less row 30, which the tour marks as bad.
    assert re.search(r"Replaying: 100%\|.*\| 9/9", printed(outputs["replay"]))
    (summary,) = shown(outputs["replay"], "text/plain")
    assert "9 requests acknowledged, 2 episodes finished, 1 bad row skipped, 0 failed" in summary


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("cell", "in_html", "in_text"),
    [
        ("store", OLD_EPISODE, "<Store"),
        ("episode", "tactile_padding", f"<Episode {OLD_EPISODE}"),
        ("stream", "(150, 240, 320, 3)", "<Stream tactile_left"),
        ("windows", "(8, 240, 320)", "<Windows"),
        ("show", "data:video/mp4;base64,", "<Video of"),
        ("strip", "data:image/jpeg;base64,", "<Window 2"),
        ("label", "hand in view", "outcome: failure"),
        ("pandas", "bad_frames", "react"),
        ("polars", "intensity_spikes", "shape: (3, 3)"),
    ],
)
def test_a_cell_shows_html_and_text(outputs, cell, in_html, in_text):
    (html,), (text,) = shown(outputs[cell], "text/html"), shown(outputs[cell], "text/plain")
    assert in_html in html
    assert in_text in text


@pytest.mark.heavy
@pytest.mark.parametrize("cell", ["plot", *PLOTTING_WAYS])
def test_a_plot_shows_once_as_the_cells_value(outputs, cell):
    pictures = [base64.b64decode(picture)[:4] for picture in shown(outputs[cell], "image/png")]
    assert pictures == ([] if cell == "kept-quiet" else [b"\x89PNG"])


@pytest.mark.heavy
def test_keys_complete_on_tab(tour):
    keys, ids, signals = ({match.strip("\"']") for match in tour[1][typed]} for typed in TYPED)
    assert {"tactile_left", "tactile_left_intensity"} <= keys
    assert "tactile_right" not in keys
    assert ids == {"ph2d/002-press-cube-h1/processed_episode_0"}
    assert signals == {"camera_top_timestamps"}

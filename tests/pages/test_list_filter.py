"""The list's filter selects what --where does, in the static report and in a real browser."""

import itertools
import shlex
import warnings
from datetime import date

import pyarrow as pa
import pytest

import epireel
from epireel.pages.listing import listing_script
from epireel.readers.conditions import meeting
from epireel.readers.store import Store
from epireel.schema.conditions import parse_condition, scalar_fields
from support.browsers import HOSTILE, chromium, expect, wait_for_list, wait_for_text, watched_page
from support.commands import command
from support.edits import add

pytestmark = pytest.mark.heavy

EPISODES = {
    "lab/[1]": ("pour water", "success", {"score": 3, "ok": True, "left arm": "a-b", "big": 2**53 + 1, "gain": 1e-5}),
    "lab/a": ("pour", "failure", {"score": 10, "ok": False, "left arm": HOSTILE, "big": 2**53, "gain": 2.0}),
    "lab/b": ("stack the cubes", "failed", {"score": -1, "mixed": 5, "left arm": "\U0001f916", "gain": 0.5}),
    "other/\xe9": ("pour the juice", None, {"mixed": "five", "left arm": "\uff21"}),
    "other/z/1": (None, "none", {}),
}
DATES = ["2026-06-02", "2026-06-13", "2025-12-31", str(date.today()), None]
VALUES = r"""* ? none None true TRUE f* success fail* fail?? *e*s* [a-f]* [!a-f]* [z-a]* []] [!]]* [ [! *[-]*
    lab/[1] lab/[[]1] lab/? other/e\u0301
    3 3.0 10 1* -1 +3 .5 1e-05 1E1 1_0 inf -inf nan 0x10 11 12.5 9007199254740992 9007199254740993
    a \uff21 \U0001f916 2026 2026-06 202606 20260602 2026-6-2 2026/06/13 2026_06_02 2.6.2026 2026-13 2026-02-30 today
    yesterday 02/06/2026 react/y-up-motion"""
SPACED = ["", "pour water", "pour *", "2 June 2026", "Jun 13, 2026", "december 2025", "30 feb 2026"]
_SELECT = """(filters) => filters.map((text) => {
  address.set({ text });
  return [window.listedEpisodes.filter(listing.filter()).map((each) => each.id), listing.problem()];
})"""


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A report, and its selection. Dates and an earlier name of a space are put straight into the catalog."""
    path = tmp_path_factory.mktemp("filter") / "store"
    for rows, (name, (task, outcome, fields)) in enumerate(EPISODES.items(), 9):
        add(path, name, rows, fps=12.5 if rows % 2 else 10, task=task, outcome=outcome)
        if fields:
            with warnings.catch_warnings(action="ignore"):  # of the field with mixed kinds
                epireel.label(epireel.open(path)[name], fields=fields, exclude=name == "lab/b")
    command("report", path, "--out", out := path.with_name("report"), "--workers", 1)
    table = (store := epireel.open(path)).catalog
    for name, values in {"date": DATES, "action_space": ["react/y-up-next-poses", *"abcd"]}.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    (out / "episodes.js").write_bytes(listing_script(table, {}, [], {}))
    return out, Store(store.opened, table)


@pytest.fixture(scope="module")
def page(listed):
    with chromium() as browser, watched_page(browser) as opened:
        opened.goto((listed[0] / "index.html").as_uri())
        wait_for_list(opened, list(EPISODES))
        yield opened


def by_where(store, conditions):
    """Nothing, where the command refuses."""
    try:
        return meeting(store, list(map(parse_condition, conditions))).catalog["id"].to_pylist()
    except epireel.UsageError:
        return []


def test_conditions_select_what_where_does(page, listed):
    store, values = listed[1], [*VALUES.encode().decode("unicode_escape").split(), *SPACED]
    names = ["id", "task", "outcome", "date", "frames", "fps", "excluded", "sim", "dataset", "action_space"]
    names += ["score", "ok", "left arm", "big", "gain", "mixed"]
    cases = [["".join(each)] for each in itertools.product(names, ["=", "!=", "<", ">="], values)]
    some = ["outcome=success", "outcome=fail*", "outcome!=failed", "frames>9", "frames <= 11", "task = pour", "ok=none"]
    cases += map(list, itertools.combinations(some, 3))
    checksums = {"record", "arrays", "table", "stamp", "fingerprint", "content_digest", "content_sketch"}
    for name in set(scalar_fields(store.catalog)) - checksums:
        cases += [[f"{name}={value}"] for value in store.catalog[name].to_pylist() if "'" not in str(value)]
    selected, expected = page.evaluate(_SELECT, list(map(shlex.join, cases))), [by_where(store, each) for each in cases]
    for case, (ids, problem), wanted in zip(cases, selected, expected, strict=True):
        assert ids == wanted, (case, problem)
    assert sum(0 < len(each) < len(EPISODES) for each in expected) > 500


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        ("outcome=success", ["lab/[1]"]),
        ("pour score>=3", ["lab/[1]", "lab/a"]),
        ("score>=3 WATER", ["lab/[1]"]),
        ("task=pour", ["lab/a"]),
        ("task=pour water score > 1", ["lab/[1]"]),
        ("task=pour* juice", ["other/\xe9"]),
        ('task="stack the cubes" lab', ["lab/b"]),
        ("--where 'outcome=fail*' --where=frames<11", ["lab/a"]),
        ("date>2 June 2026 lab", ["lab/a"]),
        ("left arm=a-b", ["lab/[1]"]),
        ('"the cubes"', ["lab/b"]),
        ("score!=3 lab", ["lab/a", "lab/b"]),
        ("onerror", ["lab/a"]),
    ],
)
def test_words_and_conditions_are_typed_together(page, typed, ids):
    page.get_by_label("Filter").fill(typed)
    wait_for_list(page, ids)
    expect(page, "#why-none").to_be_hidden()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("outcom=success", "There is no column “outcom”. Did you mean “outcome”?"),
        ("findings=stuck", "Choose a finding in the menu"),
        ("outcome=sucess", "No episode matches outcome=sucess. Values of outcome include: failed, failure,"),
        ("frames>many", "frames holds numbers"),
        ("mixed>3", "10 comes before 9"),
        ("date>13/06/2026", "Write it as 2026-06-02"),
        (">3", "needs a column"),
        ("stamp=*", "does not hold the column stamp"),
        ("'left arm=x'", HOSTILE),
        ("task=" + "*?" * 500, "No episode matches"),
        ("a" * 2001, "over the limit"),
    ],
    ids=lambda text: text[:16],
)
def test_a_filter_that_cannot_match_says_why(page, typed, cause):
    page.get_by_label("Filter").fill(typed)
    wait_for_text(page, "#count", "No episode matches")
    assert cause in page.locator("#why-none").inner_text() and page.locator("#why-none").is_visible()


def test_the_menus_of_fields_and_exclusion_filter_too(page):
    page.get_by_label("Filter").fill("")
    for name, value, ids in (
        ("excluded", "yes", ["lab/b"]),
        ("score", "10", ["lab/a"]),
        ("left arm", HOSTILE, ["lab/a"]),
    ):
        page.get_by_label(name).select_option(value)
        wait_for_list(page, ids)
        page.get_by_label(name).select_option("")
    expect(page, "#facts").to_contain_text("excluded1")
    expect(page, "#list .tags").to_contain_text([f"left arm: {HOSTILE}", "excluded"])

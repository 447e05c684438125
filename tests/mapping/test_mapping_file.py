"""Reading a mapping: what people type gives the same rules, and a mistake names its line before anything is written."""

import pytest
import yaml

import epireel
from epireel.converters.mapping.parsing import parse_mapping
from support.commands import command
from support.mapped import TWO_ARMS, saved, two_arms
from support.recordings import has_words


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    return two_arms(tmp_path_factory.mktemp("arms") / "store")


@pytest.mark.parametrize(
    "data",
    [
        TWO_ARMS.encode("utf-8-sig"),
        TWO_ARMS.encode("utf-16"),
        TWO_ARMS.replace("\n", "  \r\n\r\n").encode(),
        f"# A title\n---\n{TWO_ARMS}...\n".encode(),
        TWO_ARMS.replace("fps: 10", "FPS: 10 Hz").replace("from_unit: deg", "From-Unit: Degrees").encode(),
        TWO_ARMS.replace("0.01", "1e-2").replace("fps: 10", "fps: '10,0'").encode(),
        TWO_ARMS.replace("{embodiment: in_degrees}", "embodiment=in_degrees").encode(),
    ],
    ids=range(7),
)
def test_spellings_give_the_same_mapping(data, tmp_path):
    (tmp_path / "m.yaml").write_bytes(data)
    assert parse_mapping(tmp_path / "m.yaml").recorded() == parse_mapping(yaml.safe_load(TWO_ARMS)).recorded()


def test_names_that_yaml_takes_for_other_things_stay_names(tmp_path):
    (rule,) = parse_mapping(saved(tmp_path, "state: {from: q, as: [y, no, on, 1.10, 007]}")).rules
    assert rule.state[0].names == ["y", "no", "on", "1.10", "007"]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("streams: {top: cam0}", "stream: {top: cam0}", 4, "'stream' 'streams'"),
        ("{top: front}", "{top: frnt}", 11, "lab/two/b 'frnt' 'front'"),
        ("[pan.pos, elbow.pos]", "[pan.pos, elbow_pos]", 6, "'elbow_pos' 'elbow.pos'"),
        ("take: [2, 0]", "take: [3, 0]", 9, "positions 0 to 2"),
        ("{from: action, as", "{from: acton, as", 15, "'acton' 'action'"),
        ("as: [grip]", "as: [grip, pinch]", 7, "take has 1"),
        ("as: [grip]", "as: [pan]", 7, "two 'pan'"),
        ("scale: 0.01", "scale: small", 7, "number 'small'"),
        ("scale: 0.01", "resample: lineer", 7, "'linear'"),
        ("scale: 0.01", "from_unit: mm, unit: rad", 7, "mm cannot rad"),
        ("{from: state, as: [pan, wrist], unit: rad}", "{from: state, as: [pan, wrist], unit: deg}", 13, "pan deg rad"),
        ("{embodiment: in_radians}", "{embodyment: in_radians}", 10, "'embodiment'"),
        ("fps: 10", "fps: 0", 1, "fps must"),
        ("fps: 10", "fps: 10\nfps: 20", 2, "twice"),
        ("    streams: {top: cam0}", "\tstreams: {top: cam0}", 4, "tabs"),
        ("fps: 10", "fps:\u00a010", 2, "no-break"),
        ("{embodiment: in_radians}", "{id: */b}", 10, "glob quotes"),
        ("{top: cam0}", "{state: cam0}", 4, "Reserved"),
        ("fps: 10", "fps: !!python/object/apply:os.mkdir [ran]", 1, "only plain values"),
    ],
)
def test_a_mistake_names_its_line_and_nothing_is_written(old, new, line, words, arms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, TWO_ARMS.replace(old, new))
    said = command("convert", arms, "--out", "out", "--mapping", "robot.yaml", status=2)
    assert has_words(said, words) and f"robot.yaml, line {line}" in said, said
    assert [path.name for path in tmp_path.iterdir()] == ["robot.yaml"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty inspect"),
        ("#" * 600_000, "limit 512"),
        ("a: &a [*a]", "levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 30}]\n" for n in range(1, 7)), "100,000 values"),
        ("[" * 5000, "nests"),
        ("- fps", "keys with values"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_mapping_or_past_a_limit_is_refused(text, words, tmp_path):
    with pytest.raises(epireel.UsageError) as error:
        parse_mapping(saved(tmp_path, text))
    assert has_words(str(error.value), words)


def test_an_episode_that_no_rule_fits_fails_by_name_and_the_others_convert(arms, tmp_path):
    mapping = saved(tmp_path, TWO_ARMS.replace("in_radians", "other"))
    said = command("convert", arms, "--out", tmp_path / "out", "--mapping", mapping, status=1)
    assert has_words(said, "lab/two/b: no rule embodiment in_radians") and "1 converted" in said


def test_the_flags_and_a_file_do_not_mix(arms, tmp_path):
    flags = ["--mapping", saved(tmp_path, TWO_ARMS), "--state", "state"]
    assert "their own" in command("convert", arms, "--out", tmp_path / "out", *flags, status=2)

"""Names and text from recordings."""

import pytest

from epireel.common.text import glob_matcher


@pytest.mark.parametrize(
    ("globs", "expected"),
    [([], []), (["a*"], ["a1", "a[1]"]), (["a[1]"], ["a1", "a[1]"]), (["a", "?1"], ["a1", "A1"])],
)
def test_a_glob_matches_whole_texts_in_their_own_case_and_itself(globs, expected):
    assert list(filter(glob_matcher(globs), ["", "a1", "A1", "a[1]"])) == expected

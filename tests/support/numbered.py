"""Whether an imported episode shows the frames that were numbered for it."""

from support.recordings import number_of, tag_of

LENGTHS = (12, 9, 10)


def assert_numbered(store, lengths=LENGTHS):
    assert store.catalog["id"].to_pylist() == [f"lerobot/cubes/episode_{n:06d}" for n in range(len(lengths))]
    for number, (episode, length) in enumerate(zip(store, lengths, strict=True)):
        assert episode["state"].tolist() == [[number, row, 0.5] for row in range(length)]
        assert (episode["action"] == episode["state"] + 1).all() and episode["action_valid"].all()
        frames = episode["top"][:]
        assert number_of(frames) == list(range(length)) and set(tag_of(frames)) == {number}
        assert not episode["bad"].any()

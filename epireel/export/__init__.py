"""`epireel export`: writes a selection as a LeRobot dataset, or as a link through which LeRobot reads the store.

LeRobot itself is not needed. An export has four steps, and a file for each:

    run.py         the entry point, which calls the other three
    plan.py        checks that the episodes fit one dataset, and lists what is left out
    features.py    chooses the dataset's features, and gives their values
    dataset.py     writes the rows, the statistics and meta/, in version 3.0 or 2.1

To add a feature to the dataset, see the top of features.py. No other file has to change.

The other files each hold one detail:

    rows.py        which rows are exported, and their times
    tasks.py       the tables of tasks and subtasks
    cameras.py     writes a camera as MP4 files or as a column of images
    packets.py     which packets of a video can be copied
    sampling.py    which pictures the statistics come from
    packing.py     the shared files of version 3.0
    folder.py      puts a complete dataset in place, and recognises one that is still current
    side_files.py  the licence, the README and other files of an imported dataset
    link.py        writes, checks and reads a link. `epireel.integrations.lerobot` gives its rows to LeRobot

In this package, an *imported* episode is one that was converted from a LeRobot dataset without a mapping. It is
exported with its original keys and values, so that LeRobot reads the export as it read the original.
"""

"""The pages that show a store: notebook output, the static report, and the viewer.

    notebook.py    summaries, `show()` and `plot()` in a notebook
    report.py      `epireel report`
    viewer/        `epireel view`, which adds editing to the report's pages

They share these:

    overview.py    totals, also for `epireel info`
    first_page.py  the first page, with listing.py for its list of episodes and lags.py for its lags
    episode.py     the content of an episode's page
    panels.py      which values are plotted, and the lanes of the timeline
    plots.py       the plots of an episode's page, and their numbers
    pictures.py    small frames, tiles and videos
    templating.py  the Jinja templates in templates/, and the scripts and styles in static/
"""

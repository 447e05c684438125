"""`epireel inspect`: what recordings hold, before any is converted.

groups.py  reads a few recordings of each kind, and groups them by shape
report.py  prints the groups and what differs between them
draft.py   writes a mapping to start from
"""

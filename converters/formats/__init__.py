"""Readers of the kinds of file that sources share. Sources reach them through `api`."""

"""Readers of the file formats that several sources share. Sources reach them through `epireel.converters.api`."""

"""What `--help` shows."""

import re

import pytest

from epireel.cli import cli
from support.commands import command

pytestmark = pytest.mark.pins


@pytest.mark.parametrize("name", ["", *cli.commands])
def test_help_has_examples(name):
    assert f"  epireel {name}" in command(*name.split(), "--help").partition("Example")[2]


def test_every_option_is_explained():
    options = [(name, each) for name, own in cli.commands.items() for each in own.params if each.opts[0][0] == "-"]
    assert options and not [(name, each.name) for name, each in options if not each.help]


def test_commands_are_listed_by_task_and_each_once():
    listing = command("--help").partition("Options:")[2].partition("Examples:")[0]
    sections = {
        title: re.findall(r"(?m)^  (\w\S*)", body) for title, body in re.findall(r"(?m)^(\w.*):\n((?: .*\n)+)", listing)
    }
    assert sections["Bring data in"] == ["inspect", "convert", "sample"] and "label" in sections["Edit"]
    assert sorted(name for names in sections.values() for name in names) == sorted(cli.commands)

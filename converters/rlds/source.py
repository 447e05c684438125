"""To be written."""

from epireel.converters.api import Source


class Rlds(Source):
    def find(self, folder):
        return ()

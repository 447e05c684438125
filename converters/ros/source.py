"""To be written."""

from epireel.converters.api import Source


class Ros(Source):
    def find(self, folder):
        return ()

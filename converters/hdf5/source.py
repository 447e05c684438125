"""To be written."""

from epireel.converters.api import Source


class Hdf5(Source):
    def find(self, folder):
        return ()

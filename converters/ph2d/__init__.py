"""PH2D: head-camera demonstrations by humans and humanoids, one HDF5 file an episode."""

"""`epireel export`: a selection as a LeRobot v3 dataset."""

"""`epireel export`: a selection as a LeRobot dataset, or as a link that stands for one."""

"""React: hand-held tactile sensors, RGB-D cameras and tracked poses."""

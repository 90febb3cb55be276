"""One folder for each thing that ovbench does beside `run` and `report`."""

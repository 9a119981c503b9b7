"""The table of raw outputs, from which every metric and calibration is computed."""

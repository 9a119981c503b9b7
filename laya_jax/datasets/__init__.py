"""Files as people save them, read into checked values."""

"""Running a model over labelled data, and reporting how it did."""

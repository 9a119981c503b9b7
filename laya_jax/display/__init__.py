"""Showing results in a terminal, in a notebook and as a page. Users' text stays text."""

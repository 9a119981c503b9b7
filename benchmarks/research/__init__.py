"""Studies of any checkpoint on your own copy of the data. Each prints a Markdown table."""

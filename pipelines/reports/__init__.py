"""What a dataset holds, for people: in a terminal, on a page and on its card."""

"""`deploykit check`: what will be slow in a model or a program."""

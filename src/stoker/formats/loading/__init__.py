"""Decodes one whole file into one value: what `stoker.load` gives. `registry` is the way in."""

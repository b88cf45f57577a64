"""Writers, readers and faults around one proxy, with every answer checked for staleness and tearing.

`books` is the data and its invariants, `transactions` changes it, and `reads` asks about it. `checker` judges the
answers, `clients` keeps all of that going, `faults` breaks things, and `run` puts them in order.
"""

"""The built-in rewards. Each is made from its settings, and scores only in a reward process.

One that has a method `readable(gold)` has its golds checked when the data loads. The gold is the answer, or the
column that its attribute `gold` names.
"""

"""The built-in rewards. Each is made from its settings, and scores only in a reward process.

If a reward has a method `readable(gold)`, its golds are checked when the data loads. The gold is the row's answer, or
the column that the reward's attribute `gold` names.
"""

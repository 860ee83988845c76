"""From files, hub data sets and generated tasks to prompts as token ids.

A source is read into tables of rows (sources.py, tables.py). Each row becomes a `Problem` (problems.py, columns.py),
and each problem a tokenized `Prompt` (prompts.py). loading.py runs those stages, and order.py picks a step's prompts.
"""

"""`grpo report`: runs become statistics, figures, tables and one page."""

"""How good an output is: its scores against gold, and a report."""

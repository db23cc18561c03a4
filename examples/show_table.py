"""Prints a job's Parquet output: python examples/show_table.py jobs/out/reviews.parquet"""

import sys

import duckdb

duckdb.read_parquet(sys.argv[1]).select("* EXCLUDE (_error, _filled)").show(max_width=150, max_col_width=44)

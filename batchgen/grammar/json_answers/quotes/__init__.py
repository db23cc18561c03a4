"""`x-quote`: strings that are pieces of a row's cell, and where in it they are."""

"""`split`: a long cell is cut into pieces, each is asked, and their answers are merged."""

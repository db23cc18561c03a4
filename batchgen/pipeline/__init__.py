"""The way of a row: source -> prompt -> plan -> Answerer -> store -> assemble -> sink."""

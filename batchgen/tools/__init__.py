"""What surrounds a run: `init`, `preview`, `plan`, `status`, `gc` and `doctor`."""

"""What a job learns from labelled rows: corrections, and the nearest of them as examples."""
